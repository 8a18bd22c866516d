"""The doctor's checks of devices and files."""

import os
import pwd
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modeld.bus.inputs import INPUT_PARAMS, apply_car_params, apply_params
from modeld.bus.params import Params
from modeld.engines.compiling.compiler import architecture
from modeld.engines.cuda import driver
from modeld.engines.cuda.toolkit import NoCompiler
from modeld.engines.devices import check_device, hardware_name, preferred_target, prepare_tinygrad
from modeld.live.scheduling import PRIORITY_REMEDY, listed
from modeld.models.reader import read_contract
from modeld.selection import current_choice
from modeld.settings import Settings
from modeld.store.catalogs import Catalogs
from modeld.store.entry import Entry, LocalModel, Model
from modeld.store.operation import Operation
from modeld.store.sources import local_path
from modeld.store.store import Store
from modeld.util.errors import InputError, ModeldError, did_you_mean
from modeld_msgs import MessageError

_LEAST_FREE_BYTES, _AMPLE_FREE_BYTES = 200e6, 4e9


class Caution(ModeldError):
    """The daemon would run, but perhaps not as was meant."""


def gpu(settings: Settings) -> str:
    target = preferred_target(settings.engine_options)
    if target.device == "CPU" and settings.device.lower() == "auto" and settings.engine != "onnxruntime":
        raise Caution("none was found, so models run on the CPU; install its driver, or set `device` to cpu")
    if target.device != "CPU":
        with tempfile.TemporaryDirectory() as scratch:
            architecture(target, Path(scratch))  # opens it
    cuda = "" if target.cuda_ordinal is None else f", whose driver supports CUDA {driver.version()}"
    return f"{target.engine} on {hardware_name(target)}{cuda}"


def compiler(settings: Settings) -> str:
    if (target := preferred_target(settings.engine_options)).engine == "onnxruntime":
        return "onnxruntime needs none"
    with tempfile.TemporaryDirectory() as scratch:  # not the home, in which root would leave files of its own
        arch = architecture(target, Path(scratch))
        if target.cuda_ordinal is None:
            return f"tinygrad has one for {target.with_architecture(arch)}"
        prepare_tinygrad(Path(scratch))
        from modeld.engines.cuda.build import prepare_nvrtc

        try:
            toolkit = prepare_nvrtc(target.cuda_ordinal)
        except NoCompiler as error:
            if check_device(settings.engine_options) != "AUTO":
                raise
            raise Caution(f"a model that is not yet built will run on the CPU, because modeld {error}") from error
    return f"{toolkit} compiles for {arch}, with the headers in {toolkit.root}/include"


def scheduling(settings: Settings) -> str:
    if absent := set(settings.cores) - (usable := os.sched_getaffinity(0)):
        raise Caution(f"core {listed(absent)} cannot be used; choose `cores` from {listed(usable)}")
    if priority := settings.realtime_priority:
        try:
            with ThreadPoolExecutor(1) as thread:  # the priority ends with it
                thread.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(priority)).result()
        except PermissionError as error:
            raise Caution(f"real-time priority {priority} is not permitted here; {PRIORITY_REMEDY}") from error
    cores = f"cores {listed(settings.cores)}" if settings.cores else "any core"
    return f"{cores}, at {f'real-time priority {priority}' if priority else 'ordinary priority'}"


def params(settings: Settings) -> str:
    store, vehicle = Params(settings.params_root), settings.vehicle
    check_writable(store.folder, "params_root")
    try:
        apply_params(vehicle, {key: store.get(key) for key in INPUT_PARAMS})
        if (car_params := store.get("CarParams")) is None:
            return f"{store.folder}, without CarParams: the longitudinal delay is {vehicle.longitudinal_delay_s:g} s"
        apply_car_params(vehicle, car_params)
    except InputError as error:
        raise Caution(f"{error}; correct it with `modeld params put`") from error
    except MessageError as error:
        raise Caution(f"CarParams is ignored, since {error}; remove it with `modeld params rm`") from error
    return f"{store.folder}, with CarParams"


def store(settings: Settings) -> str:
    check_writable(settings.home, "home")
    stored = Store(settings.home, settings.sources)
    for entry in (entries := stored.entries()):
        for fault in stored.faults(entry, Operation()):
            raise ModeldError(f"{entry.id} is damaged: {fault}; run `modeld models verify`")
    if len(stored.keys()) > len(entries):
        raise Caution("a stored model's record is lost; run `modeld models verify`")
    return f"{settings.home}, with {', '.join(entry.id for entry in entries) or 'no model'} in it"


def model(settings: Settings) -> str:
    if settings.driver_model and (path := local_path(settings.driver_model)):
        read_contract(path, driver=True)
    if settings.fallback:
        check_device(settings.fallback_options)
        if path := local_path(settings.fallback):
            read_contract(path, driver=False)
    if isinstance(chosen := _starting_model(settings), Entry):
        if not Store(settings.home, settings.sources).folder(chosen).exists():
            raise Caution(f"{chosen.id} is not stored, so a start needs the network; `modeld models pull {chosen.id}`")
        return f"{chosen.id}, which is stored"
    contract = read_contract(chosen.path, behaviour=settings.behaviour, driver=False)
    if contract.toy:
        raise Caution(f"{contract.name} is {contract.toy}; choose a trained model for anything but a trial")
    return f"{contract.name}, of the {contract.family} family"


def disk(settings: Settings) -> str:
    free, folder = min((shutil.disk_usage(_nearest(path)).free, path) for path in (settings.home, settings.params_root))
    found = f"{free / 1e9:.1f} GB free for {folder}"
    if free < _AMPLE_FREE_BYTES:
        kind = ModeldError if free < _LEAST_FREE_BYTES else Caution
        raise kind(f"only {found}, and a big model with its build takes 4; free some, as with `modeld models prune`")
    return found


CHECKS = {check.__name__: check for check in (gpu, compiler, scheduling, params, store, model, disk)}


def check_writable(folder: Path, setting: str) -> None:
    """Or, if it does not exist yet, that it could be made."""
    if not (existing := _nearest(folder)).is_dir():
        raise ModeldError(f"{existing} is not a folder; move it away, or set another `{setting}`")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        owner = next((user.pw_name for user in pwd.getpwall() if user.pw_uid == existing.stat().st_uid), "another user")
        raise ModeldError(f"cannot write in {existing}; run as its owner, {owner}, or set another `{setting}`")


def _nearest(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 (it never raises)


def _starting_model(settings: Settings) -> Model:
    """Without the network."""
    catalogs = Catalogs(settings.home, settings.sources)
    if not settings.model:
        chosen = current_choice(settings, catalogs.official).candidates(None)
        return chosen[0].model if chosen else catalogs.official.default_entry
    if path := local_path(settings.model):
        return LocalModel(path=path)
    known = {name: entry for entry in catalogs.known_bundles() for name in (entry.id, entry.ref) if name}
    if not (entry := catalogs.official.get(settings.model) or known.get(settings.model)):
        guess = did_you_mean(settings.model, [*known, *(entry.id for entry in catalogs.official.models)])
        raise Caution(f"{settings.model} is neither a file nor in a catalog that is kept here; {guess}")
    return entry
