"""A model that can be chosen: a catalog's entry, or files used in place."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, PlainValidator, model_validator

from modeld.core.errors import printable
from modeld.models.contract import BIG_PREFIX
from modeld.models.files import SAMPLE
from modeld.store.bundle import Bundle
from modeld.store.documents import Document
from modeld.store.names import NAME

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
BUNDLE_PREFIX = "sp-"

# These become parts of paths and addresses, so none can hold a slash or start with a dot.
_Name = Annotated[str, Field(pattern=f"^{NAME}$")]
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Size = Annotated[int, Field(gt=0, le=MAX_FILE_BYTES)]


class _Strict(Document):
    model_config = ConfigDict(extra="forbid")


class Blob(_Strict):
    """Bytes that can be fetched and checked on their own."""

    name: str
    sha256: _Sha256
    size: _Size | None = None


class File(_Strict):
    name: str = Field(pattern=rf"^{NAME}\.onnx$")
    sha256: _Sha256 | None = None
    size: _Size | None = None
    chunks: tuple[Blob, ...] = ()
    """The pieces that it is published in, if it is."""

    @property
    def pinned(self) -> bool:
        return bool(self.sha256 or self.chunks)


class Entry(_Strict):
    id: _Name
    title: str = Field("", max_length=200)
    purpose: Literal["driving", "driver monitoring"] = "driving"
    ref: _Name | None = None
    folder: str | None = Field(default=None, pattern=f"^{NAME}(/{NAME})*$")
    """Where the files are in the repository at `ref`."""
    files: tuple[File, ...] = ()
    """None are known of a bundle until its repository has been asked."""
    behaviour: dict[Annotated[str, Field(pattern="^[a-z_]+$")], str | bool | int | float] = Field(default={})
    bundle: Bundle | None = None

    @model_validator(mode="after")
    def _can_be_verified(self) -> Self:
        if not self.pinned and not self.ref:
            raise ValueError("it needs a sha256 for each file, or a ref at which to read their LFS pointers")
        return self

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Entry":
        name = "-".join(re.findall("[a-z0-9]+", bundle.short_name.lower()))[:40] or bundle.ref[:8]
        return cls(
            id=BUNDLE_PREFIX + name,
            title=bundle.display_name,
            ref=bundle.ref,
            behaviour=bundle.behaviour,
            bundle=bundle,
        )

    @property
    def name(self) -> str:
        return self.id

    @property
    def key(self) -> str:
        """Its name in the store. It changes with anything that would change what is stored."""
        identity = [self.ref, self.big, [(file.name, file.sha256) for file in self.files], self.behaviour_text]
        return f"{self.id}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]}"

    @property
    def pinned(self) -> bool:
        return bool(self.files) and all(file.pinned for file in self.files)

    @property
    def big(self) -> bool:
        return self.bundle.is_big if self.bundle else any(file.name.startswith(BIG_PREFIX) for file in self.files)

    @property
    def behaviour_text(self) -> str:
        settings = sorted(self.behaviour.items())
        return "".join(f"{name} = {json.dumps(value)}\n" for name, value in [("format", 1), *settings])


def _absolute(path: object) -> Path:
    if (
        not isinstance(path, str | Path)
        or not Path(path).is_absolute()
        or not re.fullmatch(r"[^\0]{1,4096}", str(path))
    ):
        raise ValueError("it should be an absolute path")
    return Path(path)


class Local(Document):
    path: Annotated[Path, PlainValidator(_absolute)]

    @property
    def name(self) -> str:
        return "sample" if self.path == SAMPLE else printable(self.path.name)

    @property
    def key(self) -> str:
        return str(self.path)


Model = Entry | Local
