"""The message that driver monitoring publishes."""

from typing import Any

from modeld.core.driver import SEATS
from modeld.session import DriverOutput
from modeld_msgs import encode

DRIVER_SERVICE = "driverStateV2"

_SCENE = {"wheel_on_right": "wheelOnRightProb", "poor_vision": "poorVisionProb"}
_SEAT = {
    "face_prob": "faceProb",
    "left_eye_prob": "leftEyeProb",
    "right_eye_prob": "rightEyeProb",
    "left_blink_prob": "leftBlinkProb",
    "right_blink_prob": "rightBlinkProb",
    "sunglasses_prob": "sunglassesProb",
    "using_phone_prob": "phoneProb",
    "sleep_prob": "sleepProb",
    "occluded_prob": "occludedProb",
}
_SEAT_LISTS = {"ready_prob": "readyProb", "not_ready_prob": "notReadyProb"}


def driver_state(output: DriverOutput, now_ns: int, execution_s: float, *, with_raw: bool) -> bytes:
    """A field whose head the model lacks stays unset."""
    values = {name: head.tolist() for name, head in output.heads.items() if head.size}

    def seat(suffix: str) -> dict[str, Any]:
        own = {name.removesuffix(suffix): head for name, head in values.items() if name.endswith(suffix)}
        means, stds = own["face_descs"][:6], own["face_descs"][6:]
        return (
            {"faceOrientation": means[:3], "faceOrientationStd": stds[:3]}
            | {"facePosition": means[3:5], "facePositionStd": stds[3:5]}
            | {field: own[name][0] for name, field in _SEAT.items() if name in own}
            | {field: own[name] for name, field in _SEAT_LISTS.items() if name in own}
        )

    left, right = (seat(f"_{name}") for name in SEATS)
    fields = {
        "frameId": output.pair.main.frame_id,
        "modelExecutionTime": execution_s,
        "gpuExecutionTime": execution_s,
        "rawPredictions": output.raw.tobytes() if with_raw else b"",
        "leftDriverData": left,
        "rightDriverData": right,
        **{field: values[name][0] for name, field in _SCENE.items() if name in values},
    }
    return encode(DRIVER_SERVICE, fields, time_ns=now_ns, valid=output.valid)
