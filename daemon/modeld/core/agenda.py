"""What the loop has to do between frames, and when."""

import math

from modeld.core.behaviour import STEP_NS

_CAMERA_CHECK_NS = 500_000_000
"""How long frames may be absent before the camera server is asked whether it is there."""
_ROUTINE_NS = 500_000_000
"""While one model serves alone and all is well, the work between frames is done only this often."""
_AHEAD_NS = 2_500_000
"""How long before a frame is due the inputs are read. The timer may be 1 ms late, and the reading as long."""


class Schedule:
    def __init__(self, now_ns: int) -> None:
        self.housekeeping_ns, self._sample_ns = 0.0, math.inf
        self._camera_check_ns, self._routine_until_ns, self._expected_ns = now_ns + _CAMERA_CHECK_NS, 0.0, 0

    def wait_ms(self, now_ns: int) -> int:
        return math.ceil(max(0, min(self.housekeeping_ns, self._sample_ns) - now_ns) / 1e6)

    def stepped(self, received_ns: int, now_ns: int) -> None:
        # A frame that came late does not make the next one late.
        self._sample_ns = min(received_ns, self._expected_ns) + STEP_NS - _AHEAD_NS
        self._camera_check_ns, self._expected_ns = now_ns + _CAMERA_CHECK_NS, received_ns + STEP_NS

    def take_camera_check(self, now_ns: int) -> bool:
        if due := now_ns >= self._camera_check_ns:
            self._camera_check_ns = now_ns + _CAMERA_CHECK_NS
        return due

    def take_sampling(self, now_ns: int) -> bool:
        if due := now_ns >= self._sample_ns:
            self._sample_ns = math.inf
        return due

    def put_off_housekeeping(self, now_ns: int) -> bool:
        """After a routine frame: whether it may wait until the next frame, or until that is missed."""
        if may := now_ns < self._routine_until_ns:
            self.housekeeping_ns = now_ns + 2 * STEP_NS
        return may

    def did_housekeeping(self, now_ns: int, due_ns: float, *, serving: bool) -> None:
        """`due_ns` is when the status or a worker next needs it."""
        self.housekeeping_ns = min(self._camera_check_ns, due_ns)
        self._routine_until_ns = min(now_ns + _ROUTINE_NS, due_ns) if serving else 0
