"""A report as text."""

from modeld.bench.driver import MEASURES
from modeld.bench.race import OURS
from modeld.bench.report import Report

_PERCENTILES = f"{'p50':>8}{'p99':>8}{'max':>8}"


def table(report: Report) -> str:
    everyone = {OURS: report[OURS]} | report["peers"]
    lines = [
        f"{report['model']}{f' ({toy})' if (toy := report['toy']) else ''}, {report['engine']} on {report['hardware']}",
        f"{report['frames']} frames from two {report['camera']} cameras at 20 Hz, in milliseconds",
        "",
        *_loops({name: result for name, result in everyone.items() if "latency" in result}),
    ]
    if "step" in report[OURS]:
        lines += ["", *_steps(everyone)]
    notes = [_comparison(name, result) for name, result in report["peers"].items()]
    if start_s := report[OURS].get("start_s"):
        notes.append(f"With a cached build, the first modelV2 comes {start_s:.2f} s after the start.")
    return "\n".join(lines + ["", *notes] * bool(notes))


def _loops(loops: dict[str, Report]) -> list[str]:
    def row(label: str, cells: list[str]) -> str:
        return f"{label:<19}" + "".join(f"{cell:>27}" for cell in cells)

    return [
        row("", list(loops)),
        row("", [_PERCENTILES] * len(loops)),
        *(row(name.replace("_", " "), [_times(loop[name]) for loop in loops.values()]) for name in MEASURES),
        row("frames over 50 ms", [str(loop["late_frames"]) for loop in loops.values()]),
        row("% of one core", [f"{loop['cpu_percent']:.1f}" for loop in loops.values()]),
    ]


def _steps(everyone: dict[str, Report]) -> list[str]:
    width = max(22, *map(len, everyone))
    rows = (f"{name:<{width}}{_times(x['step'])}   {x.get('description', '')}".rstrip() for name, x in everyone.items())
    return [f"{'step':<{width}}{_PERCENTILES}", *rows]


def _times(percentiles: dict[str, float]) -> str:
    return "".join(f" {ms:7.3f}" for ms in percentiles.values())


def _comparison(name: str, result: Report) -> str:
    ratios = (f"{what} {ratio:.2f}" for what in ("latency", "step") if (ratio := result.get(f"{what}_ratio")))
    facts = [f"median {' and '.join(ratios)} times modeld's", f"outputs differ by {result['output_difference']:.2%}"]
    if ratio := result.get("our_latency_over_step"):
        facts.append(f"modeld's whole latency is {ratio:.2f} times this step")
    return f"{name}: {'; '.join(facts)}."
