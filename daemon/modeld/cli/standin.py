from typing import Annotated, Literal

from typer import Argument, Exit, Option


def _list_layouts(wanted: bool) -> None:
    if not wanted:
        return
    from modeld.devtools.standin import LAYOUTS

    name_width, family_width = max(map(len, LAYOUTS)), max(len(layout.family) for layout in LAYOUTS.values())
    for name, layout in LAYOUTS.items():
        print(f"{name:{name_width}}  {layout.family:{family_width}}  {layout.note}")
    raise Exit


def standin(
    kind: Annotated[
        Literal["tiny", "small", "big"],
        Argument(help="small is the real 30 M network and big the 383 M one; tiny only has a real model's interface."),
    ],
    out: Annotated[
        str,
        Option(
            metavar="PATH",
            help="The ONNX file to write; with --layout, it may be a folder. A model counts as big only if its "
            "file name starts with big_, as in big_driving_supercombo.onnx.",
        ),
    ],
    stateful: Annotated[bool, Option("--stateful/--stateless", help="Whether the graph keeps its own history.")] = True,
    layout: Annotated[str | None, Option(metavar="NAME", help="For tiny: the real layout to take; see --list.")] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the weights.")] = 0,
    _: Annotated[bool, Option("--list", callback=_list_layouts, is_eager=True, help="Print the layouts.")] = False,
) -> None:
    """Write a random-weight model of a real model's shape. It cannot drive."""
    from modeld.devtools.standin import save_standin, standin_paths
    from modeld.util.files import user_path

    path = user_path(out)
    if out.endswith("/") and not path.exists():  # a Path forgets the slash, and would name a file
        path.mkdir(parents=True)
    parameters = save_standin(kind, path, stateful=stateful, layout=layout, seed=seed)
    paths = standin_paths(kind, path, stateful=stateful, layout=layout)
    size = sum(path.stat().st_size for path in paths)
    count = f"{parameters / 1e6:.1f} M" if parameters >= 1e5 else f"{parameters / 1e3:.0f} k"
    print(f"wrote {', '.join(map(str, paths))}: {count} random weights, {size / 1e6:.1f} MB")
