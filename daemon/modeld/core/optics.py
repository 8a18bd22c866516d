"""Which pinhole a frame was taken through."""

from dataclasses import dataclass

from modeld.core.geometry import Pinhole, Stream, camera_set
from modeld.core.inputs import World
from modeld.core.pairing import Frame


@dataclass(frozen=True)
class Optics:
    """What the user says about the cameras. Focal lengths are in pixels of the frames as they arrive."""

    focal_px: float | None = None
    wide_focal_px: float | None = None

    def pinhole(self, frame: Frame, world: World) -> Pinhole:
        """The user's word counts first, then the camera's own, then the table of comma's cameras."""
        wide, size = frame.stream is Stream.WIDE, (frame.layout.width, frame.layout.height)
        if focal_px := self.wide_focal_px if wide else self.focal_px:
            return Pinhole.centred(*size, focal_px)
        for stream, declared in world.declared_cameras:
            if stream == frame.stream and (declared.width, declared.height) == size:
                return declared
        cameras = camera_set(world.device_type, world.sensor, *size)
        return (cameras.wide if wide else cameras.narrow).scaled(*size)
