"""The `.metadata` pickle, by which `torch.distributed.checkpoint` finds our tensors, and the torch names in it.

It is spelled out here: importing the checkpoint package would cost the agent most of a second, and a large job has
millions of chunks. What repeats is put into the pickle's memo, and all the chunks of a spot take one join.
"""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Iterator, Sequence

from .catalog import Catalog
from .dcp_format import pickled_integer, pickled_name, pickled_text

_MODULE = "torch.distributed.checkpoint.metadata"
_CALL_1, _CALL_2, _CALL_3 = (arity + pickle.REDUCE for arity in (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3))


class _Memo:
    def __init__(self) -> None:
        self._places: dict[bytes, bytes] = {}
        self._definitions: list[bytes] = []
        self._count = 0
        self._size = self.get(pickled_name("torch", "Size"))

    def get(self, value: bytes) -> bytes:
        """What fetches this pickled value, once `definitions` has been written."""
        if (fetch := self._places.get(value)) is not None:
            return fetch
        store, fetch = self.new_place()
        self._definitions += value, store, pickle.POP
        self._places[value] = fetch
        return fetch

    def new_place(self) -> tuple[bytes, bytes]:
        """What keeps the value on top of the stack, and what fetches it again."""
        place, self._count = self._count.to_bytes(4, "little"), self._count + 1
        if self._count <= 256:
            return pickle.BINPUT + place[:1], pickle.BINGET + place[:1]
        return pickle.LONG_BINPUT + place, pickle.LONG_BINGET + place

    def size(self, values: Sequence[int]) -> bytes:
        """What fetches a `torch.Size`."""
        return self.get(self._size + pickle.MARK + b"".join(map(pickled_integer, values)) + pickle.TUPLE + _CALL_1)

    def definitions(self) -> bytes:
        """Those that are new. They leave the stack as it was, so they can stand anywhere."""
        found, self._definitions = b"".join(self._definitions), []
        return found


def metadata_parts(catalog: Catalog) -> Iterator[bytes]:
    """The file, in parts."""
    memo = _Memo()
    box, index, tensor, properties = (
        memo.get(pickled_name(_MODULE, name))
        for name in ("ChunkStorageMetadata", "MetadataIndex", "TensorStorageMetadata", "TensorProperties")
    )
    place = memo.get(pickled_name("torch.distributed.checkpoint.filesystem", "_StorageInfo"))
    yield pickle.PROTO + b"\x02" + pickled_name(_MODULE, "Metadata")

    size = functools.cache(memo.size)
    file = functools.cache(lambda name: _CALL_2 + place + memo.get(pickled_text(name)))
    kind = functools.cache(lambda dtype: tensor + memo.get(properties + pickled_name("torch", dtype) + _CALL_1))

    # For each set of shards: its chunks, and for each shard what stands between a key and a spot in the storage's map.
    boxes, middles = [], []
    for shards in catalog.shards:
        offsets, sizes, files = zip(*shards, strict=True)
        corners = list(map(size, offsets))
        boxes.append(box + (_CALL_2 + box).join(map(operator.add, corners, map(size, sizes))) + _CALL_2)
        middles.append(list(map(operator.add, corners, map(file, files))))
        yield memo.definitions()

    @functools.cache
    def description(dtype: str, shape: tuple[int, ...], numbers: tuple[int, ...]) -> bytes:
        chunks = pickle.MARK + b"".join([boxes[number] for number in numbers]) + pickle.LIST
        return kind(dtype) + size(shape) + memo.get(chunks) + _CALL_3

    yield pickle.MARK
    fetches = []  # of each key
    for key, (dtype, shape, spots) in catalog.tensors.items():
        described, (store, fetch) = description(dtype, shape, tuple([s.shards for s in spots])), memo.new_place()
        fetches.append(fetch)
        yield memo.definitions() + pickled_text(key) + store + described
    yield pickle.DICT + pickle.MARK
    owner = functools.cache(lambda name: memo.get(pickled_text(name)))
    for key, fetch in zip(catalog.tensors, fetches, strict=True):
        first, dot, rest = key.partition(".")
        path = owner(first) + pickled_text(rest) + pickle.TUPLE2 if dot else fetch + pickle.TUPLE1
        yield memo.definitions() + fetch + path
    yield pickle.DICT + pickle.MARK
    for entry, fetch in zip(catalog.tensors.values(), fetches, strict=True):
        head = index + fetch
        for number, _, start, data, nbytes in entry.spots:
            tail = pickled_integer(start) + pickled_integer(data + nbytes - start) + _CALL_3
            yield b"".join((head, (tail + head).join(middles[number]), tail))
    yield pickle.DICT + _CALL_3 + pickle.STOP
