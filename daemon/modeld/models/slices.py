"""The `output_slices` metadata: a pickle inside the model file, so it is never loaded unrestricted."""

import base64
import io
import pickle
from collections.abc import Mapping

from modeld.core.decode import Heads
from modeld.util.errors import InputError, first_line

MAX_TEXT_BYTES = 64 << 10


class _SliceUnpickler(pickle._Unpickler):  # the C unpickler allocates whatever size the data claims
    def find_class(self, module: str, name: str) -> type[slice]:
        if module in ("builtins", "__builtin__") and name == "slice":
            return slice
        raise InputError(
            f"its output_slices would run {module}.{name}; do not trust the file, and fetch it from its maker"
        )


def encode_slices(slices: Mapping[str, slice]) -> str:
    return base64.encodebytes(pickle.dumps(dict(slices), protocol=4)).decode()


def decode_slices(text: str, output_size: int) -> Heads:
    """The heads, with their bounds resolved and without the filler."""
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"its output_slices is over the limit of {MAX_TEXT_BYTES >> 10} KiB; export it again")
    try:
        table = _SliceUnpickler(io.BytesIO(base64.b64decode(text))).load()
    except InputError:
        raise
    except Exception as error:  # unpickling damaged data can raise nearly anything
        raise InputError(f"its output_slices is damaged ({first_line(error)}); fetch the file again") from error
    if not isinstance(table, dict):
        raise InputError("its output_slices is not a table of heads; export it again")
    return {name: _resolve(name, bounds, output_size) for name, bounds in table.items() if name != "pad"}


def _resolve(name: object, bounds: object, size: int) -> range:
    if not isinstance(name, str) or not isinstance(bounds, slice) or bounds.step not in (None, 1):
        raise InputError("its output_slices holds something other than names and plain slices; export it again")
    if not all(end is None or (isinstance(end, int) and abs(end) <= size) for end in (bounds.start, bounds.stop)):
        raise InputError(f"its {name} head does not lie within the {size} outputs; export it again")
    return range(size)[bounds]
