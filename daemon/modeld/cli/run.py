import gc
import os
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from modeld.cli import options
from modeld.util.files import read_toml


def run(
    model: options.Model = None,
    behaviour: options.Behaviour = None,
    driver_model: options.DriverModel = None,
    fallback: Annotated[
        str | None, Option(metavar="M", help="A model that is kept warm in case the first fails.")
    ] = None,
    fallback_engine: Annotated[str | None, Option(metavar="NAME", help="The fallback's own engine.")] = None,
    fallback_device: Annotated[str | None, Option(metavar="NAME", help="The fallback's own device.")] = None,
    engine: options.Engine = None,
    device: options.Device = None,
    warp_device: options.WarpDevice = None,
    transport: options.Transport = None,
    bus: options.BusAddress = None,
    remote_camera: Annotated[
        str | None, Option(metavar="ADDRESS", help="Take video or raw frames from another machine: tcp://HOST.")
    ] = None,
    calibration: Annotated[
        str | None,
        Option(metavar="ROLL,PITCH,YAW", help="A fixed calibration in radians, in place of liveCalibration."),
    ] = None,
    calibrate: options.Calibrate = None,
    focal: Annotated[float | None, Option(metavar="PX", help="The narrow camera's focal length.")] = None,
    wide_focal: Annotated[float | None, Option(metavar="PX", help="The wide camera's focal length.")] = None,
    camera_offset: options.CameraOffset = None,
    lateral_delay: options.LateralDelay = None,
    raw_predictions: options.Raw = None,
    config: options.Config = None,
) -> None:
    """Run the daemon: camera frames in, modelV2 out."""
    from setproctitle import setproctitle

    from modeld.engines.cuda import early_context
    from modeld.util.process import Child

    read_settings = partial(
        options.settings_from,
        config,
        model=model,
        behaviour=behaviour,
        driver_model=driver_model,
        fallback=fallback,
        fallback_engine=fallback_engine,
        fallback_device=fallback_device,
        engine=engine,
        device=device,
        warp_device=warp_device,
        transport=transport,
        bus=bus,
        remote_camera=remote_camera,
        calibration=calibration,
        calibrate=calibrate,
        focal=focal,
        wide_focal=wide_focal,
        camera_offset=camera_offset,
        lateral_delay=lateral_delay,
        raw_predictions=raw_predictions,
    )
    setproctitle("modeld")
    # The first worker opens the GPU and does its imports while this process does its own.
    gpu = _likely_gpu(config, engine=engine, device=device)
    open_gpu = None if gpu is None else partial(early_context.begin, gpu)
    with closing(Child("modeld.live.worker:main", "modeld.spare", before_imports=open_gpu)) as spare:
        gc.disable()  # the loop collects by hand, and until then there is no garbage to find
        from modeld.live import loop

        gc.freeze()
        loop.run(read_settings, spare)


def _likely_gpu(config: Path | None, **flags: str | None) -> int | None:
    """The CUDA device that the settings will name, long before they can be checked. A wrong guess only costs time."""
    if config and not os.path.isfile(config):  # noqa: PTH113 (a pipe can be read only once)
        return None
    stored = read_toml(config) if config else {}
    engine, device = (
        str(flags[key] or os.environ.get(f"MODELD_{key.upper()}") or stored.get(key, "auto")).lower()
        for key in ("engine", "device")
    )
    match = re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", device)
    return int(match[1] or 0) if match and engine != "onnxruntime" else None
