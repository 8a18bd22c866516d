"""What the loop and the manager say to each other. A `request` names one selection."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import Literal

from modeld.live.failover import Offer
from modeld.settings import Settings
from modeld.store.operation import Phase


@dataclass(frozen=True)
class Progress:
    """What is being waited for. One with a new request supersedes any that was pending."""

    request: str
    name: str
    phase: Phase
    detail: str
    fraction: float | None
    retrying: bool = False
    """The last try failed without getting further."""


@dataclass(frozen=True)
class Refusal:
    """It ends its own request only: rubbish in a key leaves what is pending alone."""

    request: str
    name: str
    reason: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Start:
    settings: Settings
    serving: Offer | None
    """What the loop has already: a local starting model, or whatever serves when the manager is restarted."""
    since_ns: int = field(default_factory=time.time_ns)
    """When the daemon started, by the wall clock. A selection made since then replaces `settings.model`."""
    pending: tuple[tuple[str, str], ...] = ()
    """The id and name of each request that has not yet taken over. The manager resumes or refuses each."""
    failed: tuple[str, ...] = ()
    """Requests that were refused or reverted. The last manager may not have heard, and this one must not retry them."""


@dataclass(frozen=True)
class Outcome:
    offer: Offer
    kind: Literal["serving", "proved", "failing", "refused", "reverted"]
    """The value of a `failover.Verdict`."""
    reason: str
    serving: Offer | None


@dataclass(frozen=True)
class Serving:
    """Whether a big model's output is published, and whether one is loading or shadowing."""

    big: bool
    big_coming: bool = False
    chestnut_present: bool = False
    """Without comma's external GPU, the Chestnut params must not exist: selfdrived raises alerts on them."""
    in_use: tuple[Offer, ...] = ()
    """Every model that has a worker. The manager keeps their files from being pruned."""


@dataclass(frozen=True)
class LoadFailed:
    """A worker could not load again a model that had been serving."""

    offer: Offer
    reason: str


def starting_request(name: str) -> str:
    """For the model that the settings name."""
    return hashlib.sha256(f"--model {name}".encode(errors="replace")).hexdigest()[:16]


ToManager = Start | Outcome | Serving | LoadFailed
ToLoop = Offer | Progress | Refusal | Notice
