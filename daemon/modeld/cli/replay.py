import json
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from modeld.cli import options
from modeld.cli.fetching import fetch_model
from modeld.cli.terminal import progress_bar
from modeld.core.behaviour import STEP_S
from modeld.core.errors import InputError, printable


def replay(
    sources: options.Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each segment or video.")],
    model: options.Model = None,
    behaviour: options.Behaviour = None,
    driver_model: options.DriverModel = None,
    video: Annotated[bool, Option("--video", help="Also draw overlay.mp4.")] = False,
    recorded: Annotated[bool, Option("--recorded", help="Draw the log's own modelV2. It needs no model.")] = False,
    frames: options.Frames = None,
    fov: options.Fov = None,
    focal: options.Focal = None,
    pitch: options.Pitch = None,
    yaw: options.Yaw = None,
    speed: options.Speed = None,
    calibrate: options.Calibrate = None,
    camera_offset: options.CameraOffset = None,
    lateral_delay: options.LateralDelay = None,
    raw_predictions: options.Raw = None,
    engine: options.Engine = None,
    device: options.Device = None,
    warp_device: options.WarpDevice = None,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Run a model over recordings or videos as fast as it goes, and write its messages as openpilot logs."""
    from modeld.cli.reenacting import replay_faults
    from modeld.engines.factory import open_engine
    from modeld.models.reader import read_contract
    from modeld.replay.drives import for_each
    from modeld.replay.job import Job, caption_of, check_job
    from modeld.replay.lockstep import Model
    from modeld.replay.notes import Notes
    from modeld.replay.sources import Drive, find_drives
    from modeld.replay.ticks import Footage, Tick
    from modeld.store.fault_file import SUFFIX

    settings = options.settings_from(
        config,
        model=model,
        behaviour=behaviour,
        driver_model=driver_model,
        engine=engine,
        device=device,
        warp_device=warp_device,
        calibrate=calibrate,
        camera_offset=camera_offset,
        lateral_delay=lateral_delay,
        raw_predictions=raw_predictions,
    )
    if any(source.endswith(SUFFIX) for source in sources):
        if video or recorded or frames:
            raise InputError("a fault recording holds only warped frames; leave out --video, --recorded and --frames")
        replay_faults(sources, out, model, settings, as_json=as_json)
        return
    part = options.parse_frames(frames)
    footage = Footage(fov, focal, pitch, yaw, speed, None, part, settings.calibration, bool(settings.driver_model))
    notes = Notes()
    drives = find_drives(sources, notes)
    check_job(drives, out)
    report: dict[str, Any] = {"model": None, "engine": None, "segments": [], "errors": []}

    with ExitStack() as stack:
        driving = monitoring = None
        if model or not (recorded or (driver_model and not settings.model)):
            driving = read_contract(options.model_path(settings), behaviour=settings.behaviour, driver=False)
        if settings.driver_model:
            monitoring = read_contract(fetch_model(settings.driver_model, settings), driver=True)
        road, cabin = (
            Model(contract, stack.enter_context(closing(open_engine(contract, settings.engine_options))))
            if contract
            else None
            for contract in (driving, monitoring)
        )
        if main := road or cabin:
            report |= {"model": caption_of(main.contract), "engine": main.engine.description}
        job, bar = Job(out, settings, footage, notes, road, video, recorded, cabin), stack.enter_context(progress_bar())
        task, segments = bar.add_task("", total=None), sum(len(drive.names) for drive in drives)

        def on_tick(tick: Tick) -> None:
            total = tick.expected_frames and min(tick.expected_frames * segments, len(footage.frames) * len(drives))
            bar.update(task, description=printable(tick.segment), advance=1, total=total)

        def replay_drive(drive: Drive) -> None:
            for written in job.replay(drive, on_tick):
                report["segments"].append(asdict(written))

        start = time.monotonic()
        report["errors"] = for_each(drives, replay_drive)
        seconds, count = time.monotonic() - start, sum(segment["frames"] for segment in report["segments"])

    report |= {"frames": count, "seconds": round(seconds, 3), "frames_per_second": round(count / seconds, 1)}
    report |= {"assumptions": notes.assumptions, "warnings": notes.warnings}
    if as_json or count:
        print(json.dumps(report, indent=2, default=str) if as_json else _summary(report))
    if report["errors"]:
        raise Exit(InputError.exit_code)


def _summary(report: dict[str, Any]) -> str:
    lines = [f"{report['model']}; {report['engine']}"] if report["model"] else []
    for segment in report["segments"]:
        files = ", ".join(str(segment[kind]) for kind in ("log", "video") if segment[kind])
        lines.append(f"{segment['frames']} frames ({segment['first_frame_id']} to {segment['last_frame_id']}): {files}")
        if rpy := segment["estimated_calibration"]:
            lines.append(f"  estimated calibration: --pitch {rpy[1]:.4f} --yaw {rpy[2]:.4f}")
    rate = report["frames_per_second"]
    speed = f"{rate:.0f} a second, {rate * STEP_S:.1f} times real time"
    lines.append(f"{report['frames']} frames in {report['seconds']:.1f} s: {speed}")
    return "\n".join(map(printable, lines))
