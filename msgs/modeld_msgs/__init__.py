"""openpilot's messages and bus addresses, usable without the daemon. The names below are public."""

from modeld_msgs._bus import Bus
from modeld_msgs._events import MessageError, decode, decode_car_params, encode, schema, service_of, split_log
from modeld_msgs._frames import FramePublisher
from modeld_msgs._services import SERVICES, Service

__all__ = [
    "SERVICES",
    "Bus",
    "FramePublisher",
    "MessageError",
    "Service",
    "decode",
    "decode_car_params",
    "encode",
    "schema",
    "service_of",
    "split_log",
]
