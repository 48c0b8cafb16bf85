"""Lists that a Lightning module fills through an epoch and reads at its end, such as `training_step_outputs`."""

from __future__ import annotations

import pickle
from typing import Any

from safelaunch import smallstate
from safelaunch.saved import load_plain

from ...state import late

MOST_BYTES = 1 << 18  # of one list: every commit copies it


class Accumulator:
    """Each item is pickled once. Past the limit only the list's head is kept, so a hook finds it not empty."""

    def __init__(self) -> None:
        self.whole = True
        self._items: list[bytes] = []
        self._nbytes = 0
        self._last: Any = None
        self._open: tuple[late.LateReads, int] | None = None  # the items from this one on have its placeholders

    def capture(self, values: list[Any]) -> list[bytes]:
        if self._open is not None:
            (reads, first), self._open = self._open, None
            if reads.have_arrived:
                self._items[first:] = map(reads.fill, self._items[first:])
            else:
                self._items, self._nbytes = [], 0
        if len(values) < len(self._items) or (self._items and values[len(self._items) - 1] is not self._last):
            self._items, self._nbytes = [], 0
        self.whole = True
        if (current := late.current()) is not None:
            self._open = current, len(self._items)
        for value in values[len(self._items) :]:
            if self._nbytes > MOST_BYTES or (data := _pickled(value)) is None:
                self.whole = False
                break
            self._items.append(data)
            self._nbytes, self._last = self._nbytes + len(data), value
        return self._items

    @staticmethod
    def restore(items: list[bytes]) -> list[Any]:
        return [load_plain(data) for data in items]


def _pickled(value: Any) -> bytes | None:
    try:
        data, large = smallstate.dumps(value, lambda tensor: tensor.nbytes > 4 * MOST_BYTES, None, late.tensor_bytes)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None
    return None if large else data
