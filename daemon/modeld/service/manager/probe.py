"""Prints what the manager needs of a model's contract. Parsing a big file would hold its GIL for seconds."""

import sys
from pathlib import Path

from modeld.core.errors import InputError, printable
from modeld.store.documents import Document


class Facts(Document):
    big: bool


def probe(path: Path) -> Facts:
    from modeld.models.reader import read_contract

    contract = read_contract(path, driver=False)
    return Facts(big=contract.big)


if __name__ == "__main__":
    try:
        print(probe(Path(sys.argv[1])).model_dump_json())
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
