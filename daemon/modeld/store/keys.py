"""The param keys that choose a model, and the format of their values."""

import hashlib
import json
import re
from typing import Any, Literal

import capnp

from modeld.store.catalogs import FIRST_OFFICIAL_INDEX, Catalog
from modeld.store.entry import COMMIT, Bundle, Entry, LocalModel, Model
from modeld.util.documents import Document, parse_json, validated
from modeld.util.errors import InputError
from modeld_msgs import schema

ACTIVE_BUNDLE = "ModelManager_ActiveBundle"
DOWNLOAD_INDEX = "ModelManager_DownloadIndex"
DOWNLOAD_REF = "ModelManager_DownloadRef"
CLEAR_CACHE = "ModelManager_ClearCache"
RUNNER_CACHE = "ModelRunnerTypeCache"
BIG_LOADING = "ChestnutLoading"
BIG_ACTIVE = "ChestnutActive"

STOCK_RUNNER = b"2"
_MAX_BUNDLE_BYTES = 1 << 20


class _Extension(Document):
    """modeld's own fields in the active bundle. The forks ignore them."""

    format: Literal[1] = 1
    nonce: str = ""
    local: LocalModel | None = None


class _ActiveBundle(Document):
    modeld: _Extension = _Extension()


def request_of(active_bundle: bytes | None) -> str:
    """The id of the request that this value of ModelManager_ActiveBundle makes."""
    return hashlib.sha256(active_bundle or b"").hexdigest()[:16]


def bundle_of(model: Model, catalog: Catalog) -> Bundle:
    """Describes any model as a bundle, so that the forks' screens can show it."""
    if isinstance(model, LocalModel):
        return Bundle(ref="", index=FIRST_OFFICIAL_INDEX - 1, short_name=model.name, display_name=model.name)
    return model.bundle or Bundle(
        ref=model.id,
        index=catalog.index(model),
        short_name=model.id,
        display_name=model.title or model.id,
        overrides={"folder": "openpilot"},
    )


def encode_selection(model: Model, catalog: Catalog, nonce: str) -> bytes:
    """A value for ModelManager_ActiveBundle. A new nonce makes a new request for the same model."""
    bundle = bundle_of(model, catalog)
    extension = _Extension(nonce=nonce, local=model if isinstance(model, LocalModel) else None)
    added = {"status": "downloaded", "is_big": bundle.is_big, "modeld": json.loads(extension.encode())}
    return json.dumps(bundle.wire_fields | added).encode()


def check_drives(model: Model) -> None:
    if isinstance(model, Entry) and model.purpose != "driving":
        raise InputError(f"{model.id} is for {model.purpose}; choose a driving model")


def parse_flag(data: bytes | None) -> bool:
    if data not in (None, b"0", b"1"):
        raise InputError("it is not a flag; write 1 or 0, with no newline")
    return data == b"1"


def parse_download(key: str, data: bytes) -> str | int:
    """Returns the requested index, ref or id."""
    text = data[:200].decode("utf-8-sig", "replace").strip()
    if key == DOWNLOAD_INDEX:
        if not re.fullmatch("[0-9]{1,10}", text):
            raise InputError(f"{text[:40]!r} is not an index; write a number from `modeld models list`")
        return int(text)
    if not re.fullmatch(r"[\w.-]{1,80}", text):
        raise InputError(f"{text[:40]!r} is not a ref; write a bundle's commit, or an id from `modeld models list`")
    return text


def parse_active_bundle(data: bytes | None, catalog: Catalog) -> Model:
    """An unset key selects the default."""
    if not data:
        return catalog.default_entry
    if len(data) > _MAX_BUNDLE_BYTES:
        raise InputError(f"it is over the limit of {_MAX_BUNDLE_BYTES >> 20} MiB")
    content = _parse_capnp_bundle(data) if data.startswith(bytes(4)) else parse_json(data)
    if local := validated(_ActiveBundle, content).modeld.local:
        return local
    bundle = validated(Bundle, content)
    if re.fullmatch(COMMIT, bundle.ref):
        return Entry.of_bundle(bundle)
    if not (entry := catalog.get(bundle.ref)):
        raise InputError(f"its ref {bundle.ref!r} is neither a commit nor a catalog id")
    check_drives(entry)
    return entry


def _parse_capnp_bundle(data: bytes) -> Any:
    """sunnypilot's first builds stored Cap'n Proto."""
    kind = schema("manager").ModelManagerSP.ModelBundle
    try:
        # A few bytes can claim millions of empty items. A valid message is read about once.
        with kind.from_bytes(data, traversal_limit_in_words=len(data)) as bundle:
            return bundle.to_dict()
    except (capnp.KjException, ValueError, RuntimeError) as error:
        raise InputError("it is neither JSON nor a Cap'n Proto bundle") from error
