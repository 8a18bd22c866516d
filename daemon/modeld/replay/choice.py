"""A model and the way to run it, as data from which any process can load it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from modeld.engines.base import EngineOptions
from modeld.engines.cuda import driver
from modeld.engines.devices import Target, check_device, choose_target, hardware_name
from modeld.engines.factory import open_engine, target_for
from modeld.models.contract import Contract
from modeld.models.model_files import SAMPLE
from modeld.models.reader import read_contract
from modeld.replay.lockstep import Model
from modeld.replay.pool import limited_cores
from modeld.replay.receipts import hashes
from modeld.util.errors import InputError
from modeld.util.files import source_digest


def caption_of(contract: Contract) -> str:
    return f"{contract.name}: {contract.toy}" if contract.toy else contract.name


@dataclass(frozen=True)
class Choice:
    files: tuple[Path, ...]
    """Empty for `sample`, which each installation keeps in a place of its own."""
    contract: Contract
    options: EngineOptions

    @classmethod
    def of(cls, contract: Contract, options: EngineOptions) -> Self:
        check_device(options)
        files = tuple(network.path.absolute() for network in contract.networks)
        return cls(() if files == (SAMPLE,) else files, contract, options)

    @property
    def needs_gpu(self) -> bool:
        """Once it is placed."""
        return self.options.device != "CPU" or (self.options.warp_device or "CPU").upper() not in ("CPU", "AUTO")

    @property
    def recipe(self) -> Sequence[object]:
        """All that can change a result, once it is placed. A device counts by its kind, and not by its number."""
        options, contract = self.options, self.contract
        warp = choose_target(replace(options, engine="auto", device=options.warp_device or options.device))
        targets = Target(options.engine, options.device), warp
        engine = asdict(options) | {"home": None, "device": list(map(_hardware, targets)), "warp_device": None}
        if options.engine != "onnxruntime" or warp.device != "CPU":
            engine["tuned"] = hashes(sorted((options.home / "tuned").glob("*.json")))
            engine["tinygrad"] = source_digest(_tinygrad_folder(), without="autogen")  # it may be a fork's checkout
        return contract.name, contract.sha256, asdict(contract.behaviour), engine

    def placed(self, auto: str = "auto") -> Self:
        """With its engine and device decided. `auto` is the device to take if it names none."""
        options = self.options
        if check_device(options) == "AUTO" and options.engine != "onnxruntime":
            options = replace(options, device=auto)
        engine, device = target_for(self.contract, options)
        return replace(self, options=replace(options, engine=engine, device=device))

    @contextmanager
    def open(self, cores: int | None) -> Iterator[Model]:
        contract = read_contract(*self.files or [SAMPLE], behaviour=str(self.contract.behaviour))
        if contract.sha256 != self.contract.sha256:
            raise InputError(f"{contract.networks[0].path} is not the file that the command read; start again")
        with limited_cores(cores if self.options.engine == "onnxruntime" else None):
            engine = open_engine(contract, self.options)
        with closing(engine):
            yield Model(contract, engine)


def _hardware(target: Target) -> str:
    if (ordinal := target.cuda_ordinal) is None:
        return hardware_name(target).rpartition(" cores of ")[2].partition(":")[0]
    return driver.architecture(ordinal) if ordinal < driver.device_count() else "CUDA"  # only Ray's nodes have one


def _tinygrad_folder() -> Path:
    spec = find_spec("tinygrad")
    return Path(spec.origin).parent if spec and spec.origin else Path("tinygrad")
