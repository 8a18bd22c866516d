from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def standin(
    kind: Annotated[
        Literal["small", "tiny"], Argument(help="small is the real 30 M network; tiny only has its interface.")
    ],
    out: Annotated[Path, Option(metavar="PATH", help="The ONNX file to write.")],
    stateful: Annotated[bool, Option("--stateful/--stateless", help="Whether the graph keeps its own history.")] = True,
    seed: Annotated[int, Option(min=0, help="Chooses the weights.")] = 0,
) -> None:
    """Write a random-weight model of a real model's shape. It cannot drive."""
    from modeld.models.standin import save_standin

    parameters = save_standin(kind, out, stateful=stateful, seed=seed)
    print(f"wrote {out}: {parameters / 1e6:.1f} M random weights, {out.stat().st_size / 1e6:.1f} MB")
