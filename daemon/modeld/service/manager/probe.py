"""Prints what the manager needs of a model's contract. Parsing a big file would hold its GIL for seconds."""

import sys
from pathlib import Path

from modeld.core.errors import InputError, printable
from modeld.models.contract import Family
from modeld.store.documents import Document
from modeld.store.entry import is_big


class Facts(Document):
    sha256s: tuple[str, ...]
    big: bool


def probe(path: Path) -> Facts:
    from modeld.models.reader import read_contract

    contract = read_contract(path)
    if contract.family is Family.DRIVER_MONITORING:
        raise InputError(f"{path} is for driver monitoring; choose a driving model")
    networks = contract.networks
    return Facts(sha256s=tuple(network.sha256 for network in networks), big=is_big(networks[0].path.name))


if __name__ == "__main__":
    try:
        print(probe(Path(sys.argv[1])).model_dump_json())
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
