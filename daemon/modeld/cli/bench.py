import json
from typing import Annotated, Any

from typer import Option

from modeld.cli.options import Config, Device, Engine, Json, Model, model_path, settings_from


def bench(
    model: Model = None,
    frames: Annotated[int, Option(min=1, help="Frames to time, at 20 Hz.")] = 400,
    plain: Annotated[bool, Option(help="Also time the plain loop that forks use.")] = True,
    engine: Engine = None,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Time the real daemon over real sockets, with two 1928x1208 cameras."""
    from modeld.bench.report import benchmark

    settings = settings_from(config, model=model, engine=engine, device=device)
    report = benchmark(settings, model_path(settings), frames, plain=plain)
    print(json.dumps(report, indent=2) if as_json else _table(report))


def _table(report: dict[str, Any]) -> str:
    from modeld.bench.driver import MEASURES

    loops = {name: report[key] for name, key in (("modeld", "modeld"), ("plain loop", "plain")) if key in report}

    def row(label: str, cells: list[str]) -> str:
        return f"{label:<19}" + "".join(f"{cell:>27}" for cell in cells)

    lines = [
        f"{report['model']}{f' ({toy})' if (toy := report['toy']) else ''}, {report['engine']} on {report['hardware']}",
        f"{report['frames']} frames from two {report['camera']} cameras at 20 Hz, in milliseconds",
        "",
        row("", list(loops)),
        row("", [f"{'p50':>8}{'p99':>8}{'max':>8}"] * len(loops)),
        *(
            row(
                name.replace("_", " "), ["".join(f"{ms:8.3f}" for ms in loop[name].values()) for loop in loops.values()]
            )
            for name in MEASURES
        ),
        row("frames over 50 ms", [str(loop["late_frames"]) for loop in loops.values()]),
        row("% of one core", [f"{loop['cpu_percent']:.1f}" for loop in loops.values()]),
    ]
    if "speedup" in report:
        difference = f"their outputs differ by {report['output_difference']:.2%}"
        lines += ["", f"The plain loop's median latency is {report['speedup']:.1f} times modeld's; {difference}."]
    return "\n".join(lines)
