"""Lists that only grow, such as the log history. A commit copies their last few items, however long they are."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safelaunch import smallstate
from safelaunch.saved import Saved, load_plain

OPEN_ITEMS = 8  # the newest stay open, since callbacks add to the row that has just been logged
_GROWTHS = 4  # a list that was made in one go may be changed anywhere, and is never sealed


@dataclass
class _Head:
    """What is known of one list."""

    growths: int = 0
    length: int = 0
    sealed: int = 0
    last: Any = None  # of the sealed items
    is_rewritten: bool = False


class GrowingLists:
    """Pickles the older items of each list once, onto the end of `data`, which is the commits' appendix."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._heads: dict[str, _Head] = {}

    def expect_growth(self, key: str) -> None:
        """The list of this key is a new one, and is known to be of the kind that grows."""
        self._heads[key] = _Head(_GROWTHS)

    def seal(self, key: str, values: list[Any], pack: Callable[[list[Any]], bytes | None]) -> int:
        """Returns how many of the first values are in `data`. `pack` gives None for items that cannot go there."""
        head = self._heads.get(key) or self._heads.setdefault(key, _Head())
        if head.sealed and (len(values) < head.sealed or values[head.sealed - 1] is not head.last):
            head.sealed, head.is_rewritten = 0, True  # or a sliding window would be added again at every commit
        head.growths, head.length = head.growths + (len(values) > head.length), len(values)
        if head.growths >= _GROWTHS and not head.is_rewritten and len(values) >= head.sealed + 2 * OPEN_ITEMS:
            if (packed := pack(values[head.sealed : -OPEN_ITEMS])) is None:
                head.sealed, head.is_rewritten = 0, True
            else:
                self.data += pickle.dumps((key, head.sealed, packed), 5)
                head.sealed, head.last = len(values) - OPEN_ITEMS, values[-OPEN_ITEMS - 1]
        return head.sealed


def sealed_items(saved: Saved, key: str, count: int) -> list[Any]:
    if not count:
        return []
    reader = saved.reader
    rank = reader.rank if reader.rank < reader.manifest.world_size else 0
    data = reader.record(reader.facts.donors.get(rank, rank)).appendix()  # of the record that `saved.shared` is from
    file, items = io.BytesIO(data), list[Any]()
    while file.tell() < len(data):
        found, start, packed = pickle.load(file)
        if found == key:
            items[start:] = load_plain(packed)
    if len(items) < count:
        raise ValueError(f"the checkpoint has {len(items)} of the first {count} items of {key}")
    return items[:count]


def packed(value: Any) -> bytes | None:
    """None if it does not pickle."""
    try:
        return smallstate.dumps(value, lambda _: False)[0]
    except Exception:  # an object's own pickling may raise anything
        return None
