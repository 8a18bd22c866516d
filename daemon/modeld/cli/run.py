from typing import Annotated

from typer import Option

from modeld.cli.options import BusAddress, Calibrate, Config, Device, Engine, Model, model_path, settings_from


def run(
    model: Model = None,
    engine: Engine = None,
    device: Device = None,
    bus: BusAddress = None,
    calibration: Annotated[
        str | None,
        Option(metavar="ROLL,PITCH,YAW", help="A fixed calibration in radians, in place of liveCalibration."),
    ] = None,
    calibrate: Calibrate = None,
    focal: Annotated[float | None, Option(metavar="PX", help="The narrow camera's focal length.")] = None,
    wide_focal: Annotated[float | None, Option(metavar="PX", help="The wide camera's focal length.")] = None,
    config: Config = None,
) -> None:
    """Run the daemon: camera frames in, modelV2 out."""
    from setproctitle import setproctitle

    from modeld.service import loop

    settings = settings_from(
        config,
        model=model,
        engine=engine,
        device=device,
        bus=bus,
        calibration=calibration,
        calibrate=calibrate,
        focal=focal,
        wide_focal=wide_focal,
    )
    setproctitle("modeld")
    loop.run(settings, model_path(settings))
