"""A model and the way to run it, as data from which any process can load it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from modeld.core.errors import InputError
from modeld.engines.base import EngineOptions
from modeld.engines.devices import check_device, choose_target
from modeld.engines.factory import open_engine
from modeld.fanout.cores import seeing_cores
from modeld.models.contract import Contract
from modeld.models.files import SAMPLE
from modeld.models.reader import read_contract
from modeld.replay.lockstep import Model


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
        """All of it that can change a result. Which GPU of several runs it does not."""
        options, contract = self.options, self.contract
        devices = [(name or "").upper().partition(":")[0] for name in (options.device, options.warp_device)]
        return contract.name, contract.sha256, str(contract.behaviour), options.engine, devices

    def placed(self, auto: str = "auto") -> Self:
        """With its engine and device decided. `auto` is the device to take if it names none."""
        options = self.options
        if check_device(options) == "AUTO" and options.engine != "onnxruntime":
            options = replace(options, device=auto)
        engine, device = choose_target(options)
        return replace(self, options=replace(options, engine=engine, device=device))

    @contextmanager
    def open(self, cores: int | None) -> Iterator[Model]:
        contract = read_contract(*self.files or [SAMPLE], behaviour=str(self.contract.behaviour))
        if contract.sha256 != self.contract.sha256:
            raise InputError(f"{contract.networks[0].path} is not the file that the command read; start again")
        with seeing_cores(cores if self.options.engine == "onnxruntime" else None):
            engine = open_engine(contract, self.options)
        with closing(engine):
            yield Model(contract, engine)
