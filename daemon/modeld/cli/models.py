"""`modeld models`: the model store, and the choice of model."""

import json
import logging
import re
import sys
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from modeld.cli.options import (
    BusAddress,
    Config,
    Device,
    Engine,
    Json,
    Transport,
    download_progress,
    fetch_model,
    settings_from,
)
from modeld.cli.terminal import progress_bar
from modeld.util.errors import InputError, ModeldError, printable

if TYPE_CHECKING:
    from modeld.live.supervisor import Swap
    from modeld.settings import Settings
    from modeld.store.catalogs import Catalog
    from modeld.store.entry import Entry, Model
    from modeld.store.store import Store

_SILENCE_S, _PARKED_S = 5, 2
_UNNOTICED_S = 30
"""Long enough for a manager that has only just started."""

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="List, download, choose, check and remove models.")
log = logging.getLogger(__name__)

_Wait = Annotated[bool, Option("--wait", help="Wait for the daemon's swap. Exit with 1 if the model is not accepted.")]


@app.command("list")
def list_(
    offline: Annotated[bool, Option("--offline", help="Do not download sunnypilot's catalog.")] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """List the available, stored and chosen models."""
    from modeld.selection import current_choice, listing
    from modeld.store.catalogs import Catalogs
    from modeld.store.store import Store

    settings = settings_from(config)
    catalogs = Catalogs(settings.home, settings.sources)
    try:
        bundles = catalogs.known_bundles() if offline else catalogs.bundles()
    except ModeldError as error:
        log.warning("%s", error)
        bundles = []
    store, choice = Store(settings.home, settings.sources), current_choice(settings, catalogs.official)
    rows = listing(catalogs.official, bundles, store, choice, settings.home, rules=as_json)
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    table = [("ID", "INDEX", "STATE", "MB", "SHA-256", "VERSION", "TITLE")]
    for row in rows:
        size = f"{row.size_bytes / 1e6:.1f}" if row.size_bytes else ""
        kind = (row.version or "") if row.purpose == "driving" else row.purpose
        index = "" if row.index is None else str(row.index)
        table.append((row.id, index, ", ".join(row.states), size, row.pin or "", kind, row.title))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        text = printable("  ".join(map(str.ljust, line, widths)).rstrip())
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))  # titles are any text


@app.command()
def pull(
    ids: Annotated[list[str], Argument(metavar="ID...", help="Catalog ids, or the refs of sunnypilot's bundles.")],
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Download and verify models, and print their folders.

    An interrupted download resumes.
    """
    from modeld.store.sources import local_path

    settings = settings_from(config)
    for name in filter(local_path, ids):
        raise InputError(f"{name} is a local model, which is used in place; pull takes an id from `modeld models list`")
    paths = {name: str(fetch_model(name, settings, update=True)) for name in ids}
    print(json.dumps(paths, indent=2) if as_json else "\n".join(paths.values()))


@app.command()
def use(
    model: Annotated[str, Argument(metavar="M", help="A catalog id, `default`, `sample`, an ONNX file or a folder.")],
    wait: _Wait = False,
    bus: BusAddress = None,
    transport: Transport = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Choose the driving model.

    A running daemon downloads it and swaps to it. The choice is kept across restarts.
    """
    from modeld.store.catalogs import Catalogs

    settings = settings_from(config, bus=bus, transport=transport)
    catalogs = Catalogs(settings.home, settings.sources)
    with download_progress() as operation:
        found = catalogs.find(model, operation)
    _switch(settings, catalogs.official, found, wait=wait, as_json=as_json)


@app.command()
def rollback(
    wait: _Wait = False,
    bus: BusAddress = None,
    transport: Transport = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Go back to the previous model."""
    from modeld.selection import current_choice
    from modeld.store.catalogs import read_catalog

    settings = settings_from(config, bus=bus, transport=transport)
    catalog = read_catalog(settings.catalog)
    if not (previous := current_choice(settings, catalog).previous):
        raise ModeldError("there is no earlier model to return to; choose one with `modeld models use`")
    _switch(settings, catalog, previous.model, wait=wait, as_json=as_json)


def _switch(settings: "Settings", catalog: "Catalog", model: "Model", *, wait: bool, as_json: bool) -> None:
    from modeld.models.reader import read_contract
    from modeld.selection import select
    from modeld.store.entry import LocalModel

    if isinstance(model, LocalModel):
        read_contract(model.path, driver=False)  # refuse a bad file before it becomes the choice
    request = select(settings, catalog, model)
    if not wait:
        print(json.dumps({"model": model.name, "request": request}) if as_json else f"selected {model.name}")
        return
    swap = _follow_swap(settings, request)
    if as_json:
        print(json.dumps({"model": model.name, "request": request, "outcome": swap.phase, "detail": swap.detail}))
    if swap.phase not in ("done", "probation"):
        raise ModeldError(f"{model.name} was {swap.phase}: {swap.detail}")
    if not as_json:
        print(f"{model.name} is serving" + ("" if swap.phase == "done" else "; its probation runs once frames come"))


@app.command()
def verify(
    rebuild: Annotated[
        bool, Option("--compile", help="Also compile each model. Use it after upgrading tinygrad.")
    ] = False,
    engine: Engine = None,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Check the stored models, and download damaged files again."""
    settings = settings_from(config, engine=engine, device=device)
    findings = _verify_store(settings, rebuild=rebuild)
    lines = [printable(f"{found.id}: {found.state}{found.detail and f' ({found.detail})'}") for found in findings]
    print(
        json.dumps([asdict(found) for found in findings], indent=2)
        if as_json
        else "\n".join(lines) or "no model is stored"
    )
    if failed := [found.id for found in findings if found.state == "failed"]:
        raise ModeldError(f"cannot use {', '.join(failed)}; the report says why")


@dataclass(frozen=True)
class _VerifyResult:
    id: str
    state: Literal["sound", "repaired", "failed"]
    detail: str = ""


def _verify_store(settings: "Settings", *, rebuild: bool) -> list[_VerifyResult]:
    from modeld.selection import current_choice
    from modeld.store.catalogs import Catalogs
    from modeld.store.entry import Entry
    from modeld.store.store import Store

    store, catalogs = Store(settings.home, settings.sources), Catalogs(settings.home, settings.sources)
    served = [selection.model for selection in current_choice(settings, catalogs.official).needed if selection.served]
    # If a model's record is lost, a catalog or the choice may still name it. If its folder is lost, the choice may.
    known = [*store.entries(), *catalogs.known_bundles(), *catalogs.official.models, *served]
    entries = {model.key: model for model in known if isinstance(model, Entry)}
    return [
        _verify_entry(entries[key], settings, store, rebuild=rebuild)
        if key in entries
        else _VerifyResult(key, "failed", "its record is lost; `modeld models prune` removes it")
        for key in sorted({*store.keys(), *(model.key for model in served if isinstance(model, Entry))})
    ]


def _verify_entry(entry: "Entry", settings: "Settings", store: "Store", *, rebuild: bool) -> _VerifyResult:
    from modeld.selection import check_model

    with download_progress() as operation, store.hold(entry):
        faults = store.faults(entry, operation)
        try:
            if faults or not store.record(entry.key):
                store.install(entry, operation)
            if rebuild or entry.purpose == "driving":
                check_model(entry, settings, operation, compile_it=rebuild)
        except ModeldError as error:
            return _VerifyResult(entry.id, "failed", "; ".join([*faults, str(error)]))
    return _VerifyResult(entry.id, "repaired" if faults else "sound", "; ".join(faults))


@app.command()
def prune(as_json: Json = False, config: Config = None) -> None:
    """Remove stored models that are no longer needed.

    Keeps those that are in use, pending, or needed for a restart or a rollback.
    """
    from modeld import selection
    from modeld.store.catalogs import read_catalog

    settings = settings_from(config)
    pruned = selection.prune(settings, read_catalog(settings.catalog))
    print(json.dumps(asdict(pruned), indent=2) if as_json else printable(str(pruned)))


def _follow_swap(settings: "Settings", request: str) -> "Swap":
    """Returns when the request has ended, or is on probation while no frames come."""
    import zmq

    from modeld.bus.params import Params
    from modeld.bus.sockets import Sockets, receive
    from modeld.live.failover import FINAL_PHASES
    from modeld.live.status import STATUS_SERVICE
    from modeld.live.supervisor import Swap
    from modeld.store import keys

    with Sockets(settings.endpoints, listen_only=True) as sockets, progress_bar() as bar:
        subscriber, poller, row = sockets.subscriber(STATUS_SERVICE), sockets.poller(), bar.add_task("", total=100)
        poller.register(subscriber, zmq.POLLIN)
        seen_s = driven_s = time.monotonic()
        logged, params = set(), Params(settings.params_root)
        while poller.poll(1000 * _SILENCE_S):
            state, swaps = _read_swaps(receive(subscriber) or b"")
            driven_s = driven_s if state == "waitingForCamera" else time.monotonic()
            parked = time.monotonic() - driven_s > _PARKED_S
            swap, active = swaps.get(request), params.get(keys.ACTIVE_BUNDLE)
            newer = keys.request_of(active) if active else request
            if swap and swap.phase == "superseded" and newer == request:
                # It is still the choice. The manager starts an older model first, and then takes it up again.
                swap = None
                if any(other.phase not in FINAL_PHASES for other in swaps.values()):
                    seen_s = time.monotonic()
            if swap:
                if swap.phase in FINAL_PHASES or (swap.phase == "probation" and parked):
                    return swap
                seen_s = time.monotonic()
                bar.update(row, description=swap.phase, completed=100 * max(swap.progress, 0))
                stuck = swap.phase == "shadowing" and parked
                line = f"{swap.phase}: {'waiting for the camera' if stuck else swap.detail}"
                if (subject := re.sub(r"; next try in \d+ s", "", line)) not in logged:
                    logged.add(subject)
                    log.info("%s", line)
            elif newer != request:
                if newer in swaps or time.monotonic() - seen_s > _PARKED_S:
                    return Swap(request, "", "superseded", "a newer request came")  # before the manager saw this one
            elif time.monotonic() - seen_s > _UNNOTICED_S:
                raise ModeldError(
                    "the daemon has not taken up the request, which stays stored as the choice; check that it has "
                    f"`manager = true` and reads the params in {settings.params_root}"
                )
    raise ModeldError(f"no daemon answers on {settings.bus}; the choice is stored, and applies when one starts")


def _read_swaps(data: bytes) -> tuple[str, dict[str, "Swap"]]:
    from modeld.live.status import STATUS_SERVICE
    from modeld.live.supervisor import Swap
    from modeld.monitor.status import read

    if not (message := read(STATUS_SERVICE, data)):
        raise ModeldError(f"what publishes on {STATUS_SERVICE}'s address is not modeld; check --bus")
    status, _ = message
    return status.state, {swap.request: Swap(**vars(swap)) for swap in status.swaps}
