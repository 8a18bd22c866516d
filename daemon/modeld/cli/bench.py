import json
from pathlib import Path
from typing import Annotated

from typer import Option

from modeld.cli.options import Config, Device, Engine, Json, Model, model_path, settings_from
from modeld.util.errors import InputError, ModeldError

_AGAINST = "Peers to time in the same run: general, plain, searched, pytorch[:OPTION+OPTION], onnxruntime, or all."


def bench(
    model: Model = None,
    frames: Annotated[int, Option(min=1, help="Frames to time, at 20 Hz.")] = 400,
    against: Annotated[list[str] | None, Option(metavar="PEER,PEER", help=_AGAINST)] = None,
    checkout: Annotated[
        Path | None, Option(metavar="DIR", help="Also time the daemon of another checkout of modeld, in the same run.")
    ] = None,
    plain: Annotated[
        bool | None,
        Option("--plain/--no-plain", help="Also time the plain loop that forks use. On unless a peer is named."),
    ] = None,
    starts: Annotated[int, Option(min=0, help="How often to time the start to the first modelV2.")] = 1,
    patience: Annotated[int, Option(min=1, metavar="SECONDS", help="How long a peer may take to compile.")] = 3600,
    engine: Engine = None,
    device: Device = None,
    as_json: Json = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write the JSON here.")] = None,
    config: Config = None,
) -> None:
    """Time the real daemon over real sockets, with two 1928x1208 cameras."""
    from modeld.devtools.bench.report import benchmark, table

    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"cannot write {out}; name a file in a folder that exists")
    settings = settings_from(config, model=model, engine=engine, device=device)
    plain = not (against or checkout) if plain is None else plain
    report = benchmark(
        settings,
        model_path(settings),
        frames,
        against or (),
        checkout=checkout,
        plain=plain,
        starts=starts,
        patience_s=patience,
    )
    text = json.dumps(report, indent=2)
    print(text if as_json else table(report))
    if out:
        out.write_text(text + "\n")
    if failed := report["failed"]:
        reasons = ", ".join(f"{name} ({reason})" for name, reason in failed.items())
        raise ModeldError(f"could not time {reasons}; the other figures are valid")
