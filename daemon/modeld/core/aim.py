"""Keeps the two warp matrices in step with the calibration, the cameras and the user's camera offset."""

from modeld.core.arrays import Floats
from modeld.core.geometry import shifted, warp_matrix
from modeld.core.inputs import World
from modeld.core.optics import Optics
from modeld.core.pairing import Pair
from modeld.core.warp import View

_OFFSET_KEPT = 0.9
"""The share of the way to a new camera offset that is left after each calibration message."""
_SILENT_STEPS = 40
_CLOSE_ENOUGH_M = 1e-6


class Aim:
    def __init__(self, optics: Optics, view: View) -> None:
        self._optics, self._view = optics, view
        self._basis: tuple[object, ...] = ()
        self._offset_m, self._calibrations, self._steps_unheard = 0.0, 0, 0
        self.calibrated = False

    def count_step(self) -> None:
        self._steps_unheard += 1

    def update(self, warps: Floats, pair: Pair, world: World) -> None:
        """Writes to `warps`, which must be the same array each time, only if something has changed."""
        self._ease_offset(world)
        main, extra = pair
        cameras = world.device_type, world.sensor, world.declared_cameras, main[:2], extra[:2]
        if (basis := (world.calibration, world.camera_height_m, self._offset_m, cameras)) == self._basis:
            return
        self._basis, self.calibrated = basis, world.calibration is not None
        rpy = world.calibration or (0.0, 0.0, 0.0)
        for warp, frame, model_frame in zip(warps, pair, self._view.model_frames, strict=True):
            camera = self._optics.pinhole(frame, world)
            warp[:] = shifted(
                warp_matrix(camera, model_frame, rpy), camera, rpy, self._offset_m / world.camera_height_m
            )

    def _ease_offset(self, world: World) -> None:
        if heard := world.calibrations - self._calibrations:
            self._calibrations, self._steps_unheard = world.calibrations, 0
        left_m = (world.camera_offset_m - self._offset_m) * _OFFSET_KEPT**heard
        # Only a change between frames is eased in, and a fixed calibration sends no messages to do that with.
        first, silent = not self._basis, not world.calibrations or self._steps_unheard > _SILENT_STEPS
        if first or silent or abs(left_m) < _CLOSE_ENOUGH_M:
            self._offset_m = world.camera_offset_m
        elif heard:
            self._offset_m = world.camera_offset_m - left_m
