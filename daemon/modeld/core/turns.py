"""When other work may use the device without holding up the road model."""

from modeld.core.behaviour import STEP_NS

_MARGIN_NS = 3_000_000  # cameras and schedulers jitter


def wait_ns(now_ns: int, road_frame_ns: int, work_ns: int) -> int:
    """How long to wait for the road model's next step to end; 0 to start at once.

    `road_frame_ns` is when the frame of its last finished step arrived. If two more are overdue, it is not running.
    """
    if now_ns + work_ns + _MARGIN_NS <= road_frame_ns + STEP_NS:
        return 0
    return max(0, road_frame_ns + 3 * STEP_NS - now_ns)
