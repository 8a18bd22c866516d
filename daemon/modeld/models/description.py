"""A contract as plain values, for people and their scripts."""

from typing import Any

from modeld.models.contract import Contract, Input, Signal


def describe(contract: Contract) -> dict[str, Any]:
    return {
        "name": contract.name,
        "family": str(contract.family),
        "big": contract.big,
        "toy": contract.toy,
        "sha256": contract.sha256,
        "behaviour": str(contract.behaviour),
        "behaviour_settings": contract.behaviour.settings,
        "other_behaviours": list(contract.other_versions),
        "catalog_ids": list(contract.catalog_ids),
        "assumption": contract.assumption(),
        "frame_skip": contract.frame_skip,
        "history_steps": contract.history_steps,
        "image": list(contract.view.shape),
        "networks": [
            {
                "role": str(network.role),
                "path": str(network.path),
                "checkpoint": network.checkpoint,
                "files": [
                    {"name": source.name, "chunks": len(source.parts), "size": source.size, "sha256": source.sha256}
                    for source in network.sources
                ],
                "inputs": [
                    {"name": spec.name, "shape": list(spec.shape), "dtype": spec.dtype, "content": _content(spec)}
                    for spec in network.inputs
                ],
                "outputs": network.output_size,
                "heads": {name: [at.start, at.stop] for name, at in network.heads.items()},
            }
            for network in contract.networks
        ],
    }


def _content(spec: Input) -> str:
    if spec.signal is Signal.CONSTANT:
        return f"ones at {', '.join(map(str, spec.ones))}" if spec.ones else "zeros"
    if spec.signal is Signal.STATE:
        return f"state: a queue of {spec.depth} steps" if spec.queue else "state"
    steps = [f"t-{age}" if age else "t" for age in spec.window.ages]
    when = ", ".join([*steps[:2], "...", steps[-1]] if len(steps) > 3 else steps)
    pooled = f", each the maximum of {spec.window.span} steps" if spec.window.span > 1 else ""
    return f"{spec.signal} at {when}{pooled}" if spec.depth else str(spec.signal)
