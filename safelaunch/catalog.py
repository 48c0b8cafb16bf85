"""The catalog: what a checkpoint's index says, in a form that grows with the ranks plus the keys, not their product.

Ranks that hold shards of one size write them at the same places in their files. So the catalog lists each set of
shards once, and a tensor names such sets, each with one place. The file's first line is for all ranks. Then each rank
has a line, with its record, its witness and the tensors that are its alone, which no other rank needs to read.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import codec
from .checkpoint import CATALOG, FORMAT_VERSION, Chunk, Index, Manifest, Readable, is_rank_key, owner_of, read_index
from .folder_storage import FILE_SYSTEM
from .messages import Sight

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=vars)


class Shard(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str


class Spot(NamedTuple):
    """Where each shard of one set lies in its own file. The last four fields are as in `Chunk`."""

    shards: int  # the set's place in `Catalog.shards`
    strides: Sequence[int]
    start: int
    data: int
    nbytes: int


class CatalogEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    spots: list[Spot]


@dataclass
class Catalog:
    shards: list[Sequence[Shard]] = field(default_factory=list)
    tensors: dict[str, CatalogEntry] = field(default_factory=dict)

    def add_shards(self, shards: Sequence[Shard]) -> int:
        """Returns the number by which a `Spot` names them."""
        self.shards.append(shards)
        return len(self.shards) - 1

    def add(self, key: str, dtype: str, shape: Sequence[int], *spots: Spot) -> None:
        if (entry := self.tensors.get(key)) is None:
            entry = self.tensors[key] = CatalogEntry(dtype, tuple(shape), [])
        if entry[:2] != (dtype, tuple(shape)):  # a reader would take the parts for those of one tensor
            raise ValueError(f"{key} was written both as {entry.dtype} {entry.shape} and as {dtype} {tuple(shape)}")
        entry.spots.extend(spots)


@dataclass(frozen=True)
class RankFacts:
    """What every rank needs to know of the others."""

    donors: dict[int, int]  # as in `Index`
    broken_off: int  # as in `Index`
    differing: tuple[str, ...]  # the keys that are saved for each rank apart
    saw_inputs: bool  # whether any rank's witness has inputs
    saw_generators: bool

    @classmethod
    def of(
        cls, keys: Mapping[str, object], donors: dict[int, int], broken_off: int, sights: Mapping[int, Sight]
    ) -> RankFacts:
        differing = tuple(sorted({key.partition("/")[2] for key in keys if is_rank_key(key)}))
        seen = sights.values()
        return cls(donors, broken_off, differing, any(s.shapes for s in seen), any(s.generators for s in seen))


def catalog_lines(catalog: Catalog, facts: RankFacts, sights: Mapping[int, Sight], world_size: int) -> Iterator[bytes]:
    """The catalog's file, in parts."""
    common: list[str] = []
    own: list[list[str]] = [[] for _ in range(world_size)]
    for key in catalog.tensors:
        (common if (rank := owner_of(key)) is None or rank >= world_size else own[rank]).append(key)
    lines = [
        _compact({**_excerpt(catalog, keys), "witness": sights.get(rank)}) + b"\n" for rank, keys in enumerate(own)
    ]
    head = {"format_version": FORMAT_VERSION, "facts": facts, "lengths": list(map(len, lines))}
    yield _compact(head)[:-1]
    # Item by item, since one call for all would keep the agent's heartbeats waiting.
    excerpt = _excerpt(catalog, common)
    for name, items in (("shards", excerpt["shards"]), ("tensors", excerpt["tensors"])):
        yield f', "{name}": ['.encode()
        yield from ((b"," if number else b"") + _compact(item) for number, item in enumerate(items))
        yield b"]"
    yield b"}\n"
    yield from lines


def _excerpt(catalog: Catalog, keys: Sequence[str]) -> dict[str, list[Any]]:
    numbers: dict[int, int] = {}
    tensors = [
        (key, dtype, shape, [(numbers.setdefault(spot.shards, len(numbers)), *spot[1:]) for spot in spots])
        for key in keys
        for dtype, shape, spots in [catalog.tensors[key]]
    ]
    return {"shards": [catalog.shards[number] for number in numbers], "tensors": tensors}


def index_parts(catalog: Catalog, facts: RankFacts, sights: Mapping[int, Sight]) -> Iterator[bytes]:
    """`index.json`, an `Index`, in parts. All the chunks of a spot take one join, so none is handled in Python."""

    text = functools.cache(lambda value: _compact(value) if isinstance(value, str) else _numbers(value))

    @functools.cache
    def heads(number: int) -> list[bytes]:
        columns = (map(text, column) for column in zip(*catalog.shards[number], strict=True))
        return list(map(b'{"offsets":%b,"sizes":%b,"file":%b'.__mod__, zip(*columns, strict=True)))

    yield b'{"tensors":{'
    for place, (key, (dtype, shape, spots)) in enumerate(catalog.tensors.items()):
        yield f'{"," * bool(place)}{json.dumps(key)}:{{"dtype":"{dtype}","shape":{list(shape)},"chunks":['.encode()
        for number, (shards, strides, start, data, nbytes) in enumerate(spots, 1):
            tail = b',"strides":%b,"start":%d,"data":%d,"nbytes":%d},' % (_numbers(strides), start, data, nbytes)
            yield tail.join(heads(shards))
            yield tail if number < len(spots) else tail[:-1]
        yield b"]}"
    rest = {"donors": facts.donors, "broken_off": facts.broken_off, "format_version": FORMAT_VERSION}
    yield b"}," + _compact({**rest, "witnesses": sights})[1:]


def _compact(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def _numbers(values: Sequence[int]) -> bytes:
    return f"[{','.join(map(str, values))}]".encode()


class _Section:
    """One parsed line of the file."""

    def __init__(self, catalog: Catalog, witness: Sight | None = None) -> None:
        self.catalog, self.witness = catalog, witness
        self._overlapping: dict[tuple[int, tuple[int, ...], tuple[int, ...]], list[Shard]] = {}

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> _Section:
        catalog = Catalog(fields["shards"])
        for key, dtype, shape, spots in fields["tensors"]:
            catalog.add(key, dtype, shape, *itertools.starmap(Spot, spots))
        return cls(catalog, fields.get("witness") and codec.decode(Sight, fields["witness"]))

    def chunks(self, key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Chunk]:
        def overlaps(shard: Shard) -> bool:
            sides = zip(offsets, sizes, shard[0], shard[1], strict=True)
            return all(max(a, b) < min(a + a_length, b + b_length) for a, a_length, b, b_length in sides)

        for number, strides, *place in self.catalog.tensors[key].spots:
            if (number, offsets, sizes) not in self._overlapping:  # many tensors have the same shards and box
                self._overlapping[number, offsets, sizes] = list(filter(overlaps, self.catalog.shards[number]))
            for corner, lengths, file in self._overlapping[number, offsets, sizes]:
                yield Chunk(tuple(corner), tuple(lengths), tuple(strides), file, *place)


class CatalogReader:
    """Reads a rank's line when something in it is first asked for. A checkpoint with no catalog has its index read."""

    def __init__(self, folder: Path, manifest: Manifest, storage: Readable = FILE_SYSTEM) -> None:
        self._storage = storage
        self._path, self._ranks, self._starts = folder / CATALOG, dict[int, _Section](), [0]
        self._sights: dict[int, Sight] = {}
        if CATALOG in manifest.files:
            fields = json.loads(line := _first_line(self._path, storage))
            self.facts, self._common = codec.decode(RankFacts, fields["facts"]), _Section.parse(fields)
            self._starts = list(itertools.accumulate(fields["lengths"], initial=len(line)))
        else:
            index = read_index(folder, storage)
            self.facts = RankFacts.of(index.tensors, index.donors, index.broken_off, index.witnesses)
            self._common, self._sights = _Section(_catalog_of(index)), index.witnesses

    def entry(self, key: str) -> CatalogEntry | None:
        return self._section(owner_of(key)).catalog.tensors.get(key)

    def chunks(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Chunk]:
        """The chunks that overlap this box of the tensor."""
        return self._section(owner_of(key)).chunks(key, tuple(offsets), tuple(sizes))

    def keys(self, rank: int) -> set[str]:
        """Those that this rank can read, each without the prefix of a `rank_key`."""
        keys = {*self._common.catalog.tensors, *self._section(rank).catalog.tensors}
        return {key.partition("/")[2] if is_rank_key(key) else key for key in keys if owner_of(key) in (None, rank)}

    def witness(self, rank: int) -> Sight | None:
        return self._section(rank).witness or self._sights.get(rank)

    def _section(self, rank: int | None) -> _Section:
        if rank is None or rank + 1 >= len(self._starts):
            return self._common
        if rank not in self._ranks:
            start, end = self._starts[rank : rank + 2]
            self._ranks[rank] = _Section.parse(json.loads(self._storage.get(self._path, start, end - start)))
        return self._ranks[rank]


def _first_line(path: Path, storage: Readable) -> bytes:
    line = bytearray()
    for block in storage.blocks(path):
        head, end, _ = bytes(block).partition(b"\n")
        line += head + end
        if end:
            break
    return bytes(line)


def _catalog_of(index: Index) -> Catalog:
    catalog = Catalog()
    for key, entry in index.tensors.items():
        catalog.add(key, entry.dtype, entry.shape)
        for c in entry.chunks:
            shards = catalog.add_shards([Shard(c.offsets, c.sizes, c.file)])
            catalog.add(key, entry.dtype, entry.shape, Spot(shards, c.strides, c.start, c.data, c.nbytes))
    return catalog
