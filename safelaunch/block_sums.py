"""The checksums of a file's blocks, by which a reader checks any part of it without reading the rest.

They are in a table at the file's end, and the manifest has the table's digest. The table is a line of JSON, one string
of hexadecimal digits, so a file of such lines remains one.
"""

from __future__ import annotations

import xxhash

from .checkpoint import FileEntry

BLOCK_BYTES = 1 << 16  # part of the format
_SUM_BYTES = 8  # XXH3, 64 bits
_OPENING, _CLOSING = b'"', b'"\n'
_CACHED_BYTES = 1 << 18  # the second of two passes over this many finds them in the processor's cache


class FileSums:
    """Sums up a file as it is written."""

    def __init__(self, with_table: bool = True) -> None:
        self._with_table, self._size = with_table, 0
        self._whole, self._block = xxhash.xxh3_128(), xxhash.xxh3_64()
        self._sums = bytearray()
        self._table_digest = ""

    def add(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CACHED_BYTES):
            self._whole.update(part := view[start : start + _CACHED_BYTES])
            position, self._size = self._size, self._size + len(part)
            while part and self._with_table:
                room = BLOCK_BYTES - position % BLOCK_BYTES
                self._block.update(head := part[:room])
                position, part = position + room, part[room:]
                if len(head) == room:
                    self._end_block()

    def _end_block(self) -> None:
        self._sums += self._block.digest()
        self._block.reset()

    def finish(self) -> bytes:
        """Returns the table, which must be written last."""
        if not self._with_table:
            return b""
        if self._size % BLOCK_BYTES:
            self._end_block()
        table = _OPENING + self._sums.hex().encode() + _CLOSING
        self._whole.update(table)
        self._size, self._table_digest = self._size + len(table), xxhash.xxh3_128_hexdigest(table)
        return table

    @property
    def entry(self) -> FileEntry:
        return FileEntry(self._size, self._whole.hexdigest(), self._table_digest)


def body_bytes(entry: FileEntry) -> int:
    """The length of a file without its table."""
    if not entry.table:
        return entry.size
    unquoted, digits = entry.size - len(_OPENING + _CLOSING), 2 * _SUM_BYTES
    return unquoted - digits * -(-unquoted // (BLOCK_BYTES + digits))


class SumTable:
    def __init__(self, sums: bytes) -> None:
        self._sums = sums

    @classmethod
    def parse(cls, table: memoryview, entry: FileEntry) -> SumTable | None:
        """None unless these bytes are the table that the manifest names."""
        if xxhash.xxh3_128_hexdigest(table) != entry.table:
            return None
        return cls(bytes.fromhex(str(table[len(_OPENING) : -len(_CLOSING)], "ascii")))

    def wrong_blocks(self, position: int, memory: memoryview) -> list[int]:
        """Where in `memory` those begin that are not as written. It holds whole blocks, from `position` in the file."""
        wrong, at = [], position // BLOCK_BYTES * _SUM_BYTES
        for start in range(0, len(memory), BLOCK_BYTES):
            if xxhash.xxh3_64_digest(memory[start : start + BLOCK_BYTES]) != self._sums[at : at + _SUM_BYTES]:
                wrong.append(start)
            at += _SUM_BYTES
        return wrong
