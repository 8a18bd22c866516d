import json
from typing import Any

from modeld.cli import options
from modeld.util.errors import printable


def inspect(
    model: options.ModelFiles,
    behaviour: options.Behaviour = None,
    as_json: options.Json = False,
    config: options.Config = None,
) -> None:
    """Show a model's family, inputs, history, heads, checkpoint and hash."""
    from modeld.models.contract import describe

    about = describe(options.contract_of(model, options.settings_from(config, behaviour=behaviour), behaviour))
    print(json.dumps(about, indent=2) if as_json else "\n".join(map(printable, _lines(about))))


def _lines(about: dict[str, Any]) -> list[str]:
    skip = f", frame skip {about['frame_skip']}" if about["frame_skip"] else ", kept by the graph"
    facts = {
        "model": about["name"] + (f" ({about['toy']})" if about["toy"] else ""),
        "family": about["family"] + (", big" if about["big"] else ""),
        "behaviour": about["behaviour"],
        "history": f"{about['history_steps']} steps{skip}" if about["history_steps"] else "none",
        "sha256": about["sha256"],
        "known as": ", ".join(about["catalog_ids"]),
    }
    lines = [f"{label:<12}{text}" for label, text in facts.items() if text]
    lines += ["", about["assumption"]] if about["assumption"] else []
    for network in about["networks"]:
        lines += ["", f"{network['role']} network", f"  checkpoint  {network['checkpoint'] or 'not recorded'}"]
        for file in network["files"]:
            chunks = f" in {file['chunks']} chunks" if file["chunks"] > 1 else ""
            lines.append(f"  file        {file['name']}, {file['size'] / 1e6:.1f} MB{chunks}, sha256 {file['sha256']}")
        lines.append("  inputs")
        for spec in network["inputs"]:
            shape = "x".join(map(str, spec["shape"]))
            lines.append(f"    {spec['name']:<24}{shape:<15}{spec['dtype']:<9}{spec['content']}")
        lines.append(f"  heads, in {network['outputs']} outputs")
        lines += [f"    {name:<24}{start}:{stop}" for name, (start, stop) in network["heads"].items()]
    return lines
