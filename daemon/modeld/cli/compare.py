import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from modeld.cli import options
from modeld.cli.fetching import fetch_model
from modeld.cli.terminal import pace_line, segment_progress
from modeld.util.errors import InputError, ModeldError, printable

_SIDE_HELP = f"{options.MODEL_HELP} Or `recorded`, for what the car logged."
_OwnName = Annotated[str | None, Option(metavar="NAME", help="For that side alone.")]
_OwnBehaviour = Annotated[str | None, Option(metavar="VERSION,KEY=VALUE", help="For that side alone.")]


def compare(
    a: Annotated[str, Argument(metavar="A", help=_SIDE_HELP)],
    b: Annotated[str, Argument(metavar="B", help="The same, for the other side.")],
    sources: options.Sources,
    out: Annotated[Path, Option(metavar="DIR", help="Gets report.html, summary.json and frames.csv.")],
    fail_above: Annotated[
        list[str] | None,
        Option(metavar="SIGNAL=LIMIT", help="Exit with 1 past it, such as path=0.5 or path:p99=0.2. Repeat for more."),
    ] = None,
    engine: options.Engine = None,
    engine_a: _OwnName = None,
    engine_b: _OwnName = None,
    device: options.Device = None,
    device_a: _OwnName = None,
    device_b: _OwnName = None,
    behaviour: options.Behaviour = None,
    behaviour_a: _OwnBehaviour = None,
    behaviour_b: _OwnBehaviour = None,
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
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    exact: options.Exact = False,
    redo: options.Redo = False,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Run two models over the same recordings or videos, and report what differs, and where."""
    from modeld.evaluate.gate import parse_limit
    from modeld.evaluate.job import RECORDED, SIDES, Compare
    from modeld.evaluate.report import REPORT, SEGMENTS, SUMMARY, TABLE, locked_output, write_outputs
    from modeld.evaluate.text import summary_lines
    from modeld.models.reader import read_contract
    from modeld.recordings.base import Diagnostics, ReadOptions
    from modeld.recordings.sources import find_drives
    from modeld.replay.batch import BatchOptions, check_drives, run_batch
    from modeld.replay.job import ModelSpec

    shared = {"engine": engine, "device": device, "behaviour": behaviour}
    settings = options.settings_from(
        config, **shared, calibrate=calibrate, camera_offset=camera_offset, lateral_delay=lateral_delay
    )
    limits, diagnostics = [parse_limit(text) for text in fail_above or ()], Diagnostics()
    read_options = ReadOptions(
        fov, focal, pitch, yaw, speed, None, options.parse_frames(frames), settings.calibration, track=track
    )
    drives = find_drives(sources, diagnostics)
    check_drives(drives, out / SEGMENTS)

    specs, own_flags = dict[str, ModelSpec](), ((engine_a, device_a, behaviour_a), (engine_b, device_b, behaviour_b))
    for side, name, flags in zip(SIDES, (a, b), own_flags, strict=True):
        own = {key: value for key, value in zip(shared, flags, strict=True) if value is not None}
        if name != RECORDED:
            its = options.settings_from(config, **shared | own)
            contract = read_contract(fetch_model(name, its), behaviour=its.behaviour, driver=False)
            assumption = contract.assumption(f"--behaviour-{side}")
            if assumption and contract not in (spec.contract for spec in specs.values()):
                diagnostics.assume(assumption)
            specs[side] = ModelSpec.of(contract, its.engine_options)
        elif own:
            raise InputError(f"{side.upper()} is `{RECORDED}`, which is not run; leave out --{next(iter(own))}-{side}")

    with locked_output(out), segment_progress(sum(len(drive.names) for drive in drives)) as progress:
        job = Compare(out / SEGMENTS, settings, read_options, specs)
        batch = run_batch(job, drives, BatchOptions(jobs, ray, exact, redo), diagnostics, progress)
        batch.check_range()
        summary = write_outputs(out, (a, b), drives, batch, limits, diagnostics)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        files = f"Open {out / REPORT}. {SUMMARY} and {TABLE} are beside it."
        print(*map(printable, (*summary_lines(summary), pace_line(summary), files)), sep="\n")
    if not summary["complete"]:
        raise Exit(batch.exit_code or InputError.exit_code)
    if not all(check["passed"] for check in summary["gate"]):
        raise Exit(ModeldError.exit_code)
