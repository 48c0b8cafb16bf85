"""What precedes a tensor's bytes in a data file, so that `torch.load` can read it, and the parts of such pickles.

It is spelled out here, since a tensor's header must exist apart from its bytes, which `torch.save` cannot do.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Sequence

_MAGIC, _STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_SYSTEM: dict[str, object] = {}  # torch describes the machine here, and reads none of it
_PREAMBLE = b"".join(pickle.dumps(part, 2) for part in (_MAGIC, _STREAM_VERSION, _SYSTEM))
_STORAGE_KEYS = pickle.dumps(["0"], 2)
# The types that have a class of storage, which makes for a shorter header, with the bytes of an element.
_STORAGES = {
    "float64": ("DoubleStorage", 8),
    "float32": ("FloatStorage", 4),
    "float16": ("HalfStorage", 2),
    "bfloat16": ("BFloat16Storage", 2),
    "int64": ("LongStorage", 8),
    "int32": ("IntStorage", 4),
}


def pickled_integer(value: int) -> bytes:
    """Of one that is not negative."""
    if value < 1 << 8:
        return pickle.BININT1 + value.to_bytes(1, "little")
    if value < 1 << 31:
        return pickle.BININT + value.to_bytes(4, "little")
    return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little")


def pickled_text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def pickled_name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def pickled_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def pickled_call(module: str, name: str, *arguments: bytes) -> bytes:
    return pickled_name(module, name) + pickled_tuple(*arguments) + pickle.REDUCE


def _whole(value: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + value + pickle.STOP


def header(dtype: str, sizes: Sequence[int], strides: Sequence[int], nbytes: int) -> bytes:
    """What precedes a tensor's bytes in `torch.save`'s stream format."""
    return _header(dtype, tuple(sizes), tuple(strides), nbytes)


@functools.lru_cache(1024)
def _header(dtype: str, sizes: tuple[int, ...], strides: tuple[int, ...], nbytes: int) -> bytes:
    kind, width = _STORAGES.get(dtype, ("ByteStorage", 1))
    storage = pickled_tuple(
        pickled_text("storage"),
        pickled_name("torch", kind),
        pickled_text("0"),
        pickled_text("cpu"),
        pickled_integer(nbytes // width),
        pickle.NONE,
    )
    view = (
        storage + pickle.BINPERSID,
        pickled_integer(0),
        pickled_tuple(*map(pickled_integer, sizes)),
        pickled_tuple(*map(pickled_integer, strides)),
    )
    if dtype in _STORAGES:
        tensor = pickled_call("torch._utils", "_rebuild_tensor", *view)
    else:
        rest = pickle.NEWFALSE, pickled_call("collections", "OrderedDict"), pickled_name("torch", dtype)
        tensor = pickled_call("torch._utils", "_rebuild_tensor_v3", *view, *rest)
    return _PREAMBLE + _whole(tensor) + _STORAGE_KEYS + struct.pack("<q", nbytes // width)
