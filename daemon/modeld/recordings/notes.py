"""What was assumed about a recording, and what was wrong with it."""

import logging

log = logging.getLogger(__name__)


class Notes:
    """Each note is logged the first time that it is made."""

    def __init__(self, parent: "Notes | None" = None) -> None:
        """With a parent, it passes its notes on to that."""
        self.assumptions: list[str] = []
        self.warnings: list[str] = []
        self.failure: str | None = None
        """Why a segment cannot be replayed at all."""
        self._parent, self._segments = parent, dict[str, Notes]()

    def about(self, segment: str) -> "Notes":
        """Those on one segment, which are kept with its results."""
        return self._segments.setdefault(segment, Notes(self))

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)
            self._parent.assume(text) if self._parent else log.info("%s", text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._parent.warn(text) if self._parent else log.warning("%s", text)
