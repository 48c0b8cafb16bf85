"""The two pickles that let `torch.distributed.checkpoint` read our checkpoints, and the torch names in them.

They are spelled out here. A tensor's header must exist apart from its bytes, which `torch.save` cannot do, and
importing the checkpoint package for the other would cost the agent most of a second.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .checkpoint import Index

_MAGIC, _STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_SYSTEM = {"protocol_version": _STREAM_VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
_PREAMBLE = b"".join(pickle.dumps(part, 2) for part in (_MAGIC, _STREAM_VERSION, _SYSTEM))
_STORAGE_KEYS = pickle.dumps(["0"], 2)
_METADATA = "torch.distributed.checkpoint.metadata"


def _integer(value: int) -> bytes:
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _name(module, name) + _tuple(*arguments) + pickle.REDUCE


def _size(values: Sequence[int]) -> bytes:
    return _call("torch", "Size", _tuple(*map(_integer, values)))


def _dict(items: Iterable[bytes]) -> bytes:
    """Each item is a key and then its value."""
    return pickle.MARK + b"".join(items) + pickle.DICT


def _whole(value: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + value + pickle.STOP


def header(dtype: str, sizes: Sequence[int], strides: Sequence[int], nbytes: int) -> bytes:
    """What precedes a tensor's bytes in `torch.save`'s stream format."""
    storage = _tuple(
        _text("storage"), _name("torch", "ByteStorage"), _text("0"), _text("cpu"), _integer(nbytes), pickle.NONE
    )
    tensor = _call(
        "torch._utils",
        "_rebuild_tensor_v3",
        storage + pickle.BINPERSID,
        _integer(0),
        _tuple(*map(_integer, sizes)),
        _tuple(*map(_integer, strides)),
        pickle.NEWFALSE,
        _call("collections", "OrderedDict"),
        _name("torch", dtype),
    )
    return _PREAMBLE + _whole(tensor) + _STORAGE_KEYS + struct.pack("<q", nbytes)


def dcp_metadata(index: Index) -> bytes:
    """The `.metadata` file."""
    tensors, paths, places = [], [], []
    for key, entry in index.tensors.items():
        boxes = b"".join(
            _call(_METADATA, "ChunkStorageMetadata", _size(c.offsets), _size(c.sizes)) for c in entry.chunks
        )
        properties = _call(_METADATA, "TensorProperties", _name("torch", entry.dtype))
        described = properties, _size(entry.shape), pickle.MARK + boxes + pickle.LIST
        tensors.append(_text(key) + _call(_METADATA, "TensorStorageMetadata", *described))
        paths.append(_text(key) + _tuple(*map(_text, key.split(".", 1))))
        for chunk in entry.chunks:
            where = _text(chunk.file), _integer(chunk.start), _integer(chunk.data + chunk.nbytes - chunk.start)
            places.append(
                _call(_METADATA, "MetadataIndex", _text(key), _size(chunk.offsets))
                + _call("torch.distributed.checkpoint.filesystem", "_StorageInfo", *where)
            )
    return _whole(_call(_METADATA, "Metadata", _dict(tensors), _dict(paths), _dict(places)))
