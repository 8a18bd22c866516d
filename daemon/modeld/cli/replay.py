import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from modeld.cli import options
from modeld.cli.fetching import fetch_model
from modeld.cli.terminal import pace_line, segment_progress
from modeld.util.errors import InputError, printable

if TYPE_CHECKING:
    from modeld.replay.batch import Batch


def replay(
    sources: options.Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each segment or video.")],
    model: options.Model = None,
    behaviour: options.Behaviour = None,
    driver_model: options.DriverModel = None,
    video: Annotated[bool, Option("--video", help="Also draw overlay.mp4.")] = False,
    recorded: Annotated[bool, Option("--recorded", help="Draw the log's own modelV2. It needs no model.")] = False,
    frames: options.Frames = None,
    track: options.Track = None,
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
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    exact: options.Exact = False,
    redo: options.Redo = False,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Run a model over recordings or videos as fast as it goes, and write its messages as openpilot logs."""
    from modeld.cli.reenacting import replay_faults
    from modeld.models.reader import read_contract
    from modeld.recordings.base import Diagnostics, ReadOptions
    from modeld.recordings.fault_file import SUFFIX
    from modeld.recordings.sources import find_drives
    from modeld.replay.batch import BatchOptions, check_drives, run_batch
    from modeld.replay.job import ModelSpec
    from modeld.replay.log_writer import check_destination
    from modeld.replay.replay import DRIVER, ROAD, Replay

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
        if jobs or ray:
            raise InputError("a fault recording is too short to share out; leave out --jobs and --ray")
        replay_faults(sources, out, model, settings, as_json=as_json)
        return
    part = options.parse_frames(frames)
    read_options = ReadOptions(
        fov, focal, pitch, yaw, speed, None, part, settings.calibration, bool(settings.driver_model), track=track
    )
    diagnostics = Diagnostics()
    drives = find_drives(sources, diagnostics)
    check_drives(drives, out)
    names = [name for drive in drives for name in drive.names]
    for name in names:
        check_destination(out / name)
    contracts = {}
    if model or not (recorded or (driver_model and not settings.model)):
        contracts[ROAD] = read_contract(options.model_path(settings), behaviour=settings.behaviour, driver=False)
        if assumption := contracts[ROAD].assumption():
            diagnostics.assume(assumption)
    if settings.driver_model:
        contracts[DRIVER] = read_contract(fetch_model(settings.driver_model, settings), driver=True)
    specs = {role: ModelSpec.of(contract, settings.engine_options) for role, contract in contracts.items()}

    with segment_progress(len(names)) as progress:
        job = Replay(out, settings, read_options, specs, video, recorded)
        batch = run_batch(job, drives, BatchOptions(jobs, ray, exact, redo), diagnostics, progress)
    report = _report(batch, names, out) | {"assumptions": diagnostics.assumptions, "warnings": diagnostics.warnings}
    if as_json or batch.receipts:
        print(json.dumps(report, indent=2, default=str) if as_json else _summary(report))
    batch.check_range()
    raise Exit(batch.exit_code)


def _report(batch: "Batch", names: list[str], out: Path) -> dict[str, Any]:
    from modeld.recordings.sources import OVERLAY
    from modeld.replay.job import caption_of
    from modeld.replay.log_writer import LOG_NAME

    segments = [
        {"segment": name}
        | receipt.model_dump(include={"frames", "first_frame_id", "last_frame_id", "estimated_calibration"})
        | {
            kind: out / name / file if file in receipt.files else None
            for kind, file in (("log", LOG_NAME), ("video", OVERLAY))
        }
        | {"skipped": name in batch.skipped}
        for name in names
        if (receipt := batch.receipts.get(name))
    ]
    return {
        "model": next((caption_of(spec.contract) for spec in batch.job.specs.values()), None),
        "engine": next((engine for receipt in batch.receipts.values() for engine in receipt.engines), None),
        "segments": segments,
        "errors": batch.errors,
        "frames": sum(receipt.frames for receipt in batch.receipts.values()),
    } | batch.pace


def _summary(report: dict[str, Any]) -> str:
    lines = [f"{report['model']}; {report['engine']}"] if report["model"] else []
    for segment in report["segments"]:
        files = ", ".join(str(segment[kind]) for kind in ("log", "video") if segment[kind])
        span = f"{segment['first_frame_id']} to {segment['last_frame_id']}{', done earlier' * segment['skipped']}"
        lines.append(f"{segment['frames']} frames ({span}): {files}")
        if rpy := segment["estimated_calibration"]:
            lines.append(f"  estimated calibration: --pitch {rpy[1]:.4f} --yaw {rpy[2]:.4f}")
    return "\n".join(map(printable, [*lines, pace_line(report)]))
