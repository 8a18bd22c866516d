"""The peers that `--against` can name."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from modeld.core.behaviour import Behaviour
from modeld.core.errors import InputError, did_you_mean, printable
from modeld.engines.devices import Target
from modeld.models.contract import Contract, Family

CHECKOUT = Path(__file__).parents[3]


class Entrant(NamedTuple):
    """It has a loop, a step, or both."""

    name: str
    loop: tuple[str, ...] = ()
    """A module that serves on the bus, and its arguments."""
    step: tuple[str, ...] = ()
    """A class of `Steps`, and its options."""
    kernels: str | None = None

    @property
    def ours(self) -> bool:
        return self.loop == MODELD.loop

    @property
    def in_checkout(self) -> bool:
        return (self.loop or self.step)[0].startswith("tools.")


MODELD = Entrant("modeld", ("modeld", "run"), ("modeld.bench.step_process:Ours",))
PLAIN = Entrant("plain", loop=("modeld.bench.plain_loop",))
_PEERS = (
    MODELD._replace(name="general", kernels="general"),
    PLAIN,
    Entrant("searched", loop=("tools.peers.searched",)),
    Entrant("pytorch", step=("tools.peers.pytorch:Pytorch",)),
    Entrant("onnxruntime", step=("tools.peers.bare_session:BareSession",)),
)
PYTORCH_OPTIONS = ("max-autotune", "gemm-autotune", "cudnn", "serial", "upload", "eager")
"""tools/peers/README.md describes them."""


def lineup(against: Sequence[str], target: Target) -> list[Entrant]:
    """Each item is a name, or several with commas between."""
    names = [name.strip() for item in against for name in item.split(",")]
    everyone = ["onnxruntime"] if target.device == "CPU" else ["general", "plain", "searched", "pytorch"]
    return list(dict.fromkeys(_peer(name) for given in names for name in (everyone if given == "all" else [given])))


def unfit(peer: Entrant, contract: Contract) -> str | None:
    """Why it cannot run this model."""
    one_file = [len(source.parts) for source in contract.sources] == [1]
    standard = contract.family in (Family.MERGED, Family.STATEFUL) and contract.behaviour == Behaviour()
    return None if peer.ours or (standard and one_file) else "it runs only merged and stateful models, from one file"


def _peer(name: str) -> Entrant:
    kind, colon, rest = name.partition(":")
    known = {peer.name: peer for peer in _PEERS}
    if not (peer := known.get(kind)):
        raise InputError(f"there is no peer {printable(kind)!r}; {did_you_mean(kind, [*known, 'all'])}")
    if colon and kind != "pytorch":
        raise InputError(f"{kind} has no options; write --against {kind}")
    options = rest.split("+") if colon else []
    for option in set(options) - set(PYTORCH_OPTIONS):
        raise InputError(f"pytorch has no option {printable(option)!r}; {did_you_mean(option, PYTORCH_OPTIONS)}")
    if peer.in_checkout and not (CHECKOUT / "tools" / "peers").is_dir():
        remedy = "clone modeld's repository, run `make setup` there, and use its .venv/bin/modeld"
        raise InputError(f"the {kind} peer is in tools/peers, which is not installed; {remedy}")
    if kind == "pytorch" and not find_spec("torch"):
        raise InputError("the pytorch peer needs PyTorch; run `pip install torch`, or leave it out of --against")
    return peer._replace(name=name, step=(*peer.step, *options))
