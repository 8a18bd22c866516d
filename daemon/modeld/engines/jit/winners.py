"""Search results: for each kernel, the optimisations that made it fastest on one GPU architecture.

A kernel is known by a hash of its computation, which covers shapes but neither weights nor names. So the results
for one model apply to every model of the same architecture.
"""

import hashlib
import json
import logging
import shlex
from importlib.metadata import version
from pathlib import Path

from modeld.models.contract import Contract
from modeld.util.files import replacing

FORMAT = 1
SHIPPED = Path(__file__).with_name("tuned")

Opts = tuple[tuple[str, int, int], ...]
"""tinygrad's optimisations as (name, axis, amount), in order."""

log = logging.getLogger(__name__)


class Winners:
    """The shipped results for a target such as `CUDA-sm_90`, overlaid with the user's own."""

    def __init__(self, home: Path, target: str) -> None:
        self.target = target
        name = f"{target}-tinygrad-{version('tinygrad')}.json"
        self.path = home / "tuned" / name
        self._shipped, self._own = _read(SHIPPED / name), _read(self.path)

    def __contains__(self, key: str) -> bool:
        return key in self._own or key in self._shipped

    def searched_here(self, key: str) -> bool:
        return key in self._own

    def get(self, key: str) -> Opts | None:
        """None stands for tinygrad's own choice."""
        return self._own.get(key, self._shipped.get(key))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._shipped | self._own, sort_keys=True).encode()).hexdigest()

    def save(self, key: str, opts: Opts | None) -> None:
        """Writes through at once, so that an interrupted search loses only the kernels in progress."""
        self._own = _read(self.path) | {key: opts}
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(opts)}" for key, opts in sorted(self._own.items()))
        with replacing(self.path) as staged:
            staged.write_text(f'{{"format": {FORMAT}, "kernels": {{\n{rows}\n}}}}\n')


def report_tuning(
    searched: int, total: int, contract: Contract, device: str, target: str, *, general: bool = False
) -> None:
    """`general` says that the build has no hand-written kernels, which a search would assume."""
    if searched < total and device != "CPU":
        # The files and the behaviour both decide which kernels there are.
        model = [*(str(network.path) for network in contract.networks), "--behaviour", str(contract.behaviour)]
        command = shlex.join(["modeld", "compile", "--tune", "--device", device.lower(), *model])
        command = f"MODELD_KERNELS=general {command}" if general else command
        log.warning(
            "%d of %d kernels have no search results for %s and will be slower; run `%s`",
            *(total - searched, total, target, command),
        )


def _read(path: Path) -> dict[str, Opts | None]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"format {stored['format']} is not {FORMAT}")
        return {
            key: None if opts is None else tuple((str(name), int(axis), int(amount)) for name, axis, amount in opts)
            for key, opts in stored["kernels"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning(
            "ignoring the damaged search results in %s (%s); `modeld compile --tune` makes new ones", path, error
        )
        return {}
