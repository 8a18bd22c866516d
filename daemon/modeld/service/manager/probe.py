"""Prints what the manager needs of a model's contract. Parsing a big file would hold its GIL for seconds."""

from pathlib import Path

from modeld.store.documents import Document


class Facts(Document):
    big: bool


def probe(path: Path) -> Facts:
    from modeld.models.reader import read_contract

    contract = read_contract(path, driver=False)
    return Facts(big=contract.big)
