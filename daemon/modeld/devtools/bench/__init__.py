"""`modeld bench`: times the daemon and its peers in one run, on frames from these cameras."""

from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12

LAYOUT = Nv12.padded(1928, 1208)
STREAMS = (Stream.NARROW, Stream.WIDE)
