"""What was assumed about a recording, and what was wrong with it."""

import logging

log = logging.getLogger(__name__)


class Notes:
    """Each note is logged the first time that it is made."""

    def __init__(self) -> None:
        self.assumptions: list[str] = []
        self.warnings: list[str] = []

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)
            log.info("%s", text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            log.warning("%s", text)
