"""What a loader, its samplers and its dataset carry from one batch or epoch to the next."""

from __future__ import annotations

import marshal
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from safelaunch import smallstate
from safelaunch.saved import load_plain

from ..slots.filling import fill_if_alike
from ..state import generators
from ..state.kinds import is_generator, read_generator, write_generator

# Every commit copies what has changed. Anything larger is left to the checks of the order and of the inputs.
_MOST_ITEMS, _MOST_BYTES = 1 << 13, 1 << 16
_MOST_PARTS = 64


def parts_of(loader: Any) -> list[Any]:
    """The loader, then its samplers and datasets, outer ones first."""
    found = [loader]
    for part in found:
        for name, value in _attributes(part).items():
            is_part = isinstance(value, Dataset | Sampler) or name in ("batch_sampler", "sampler", "dataset")
            if (
                is_part
                and hasattr(value, "__dict__")
                and len(found) < _MOST_PARTS
                and not any(value is p for p in found)
            ):
                found.append(value)
    return found


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def generators_of(owners: Sequence[Any]) -> list[Any]:
    return [value for owner in owners for value in _attributes(owner).values() if is_generator(value)]


def _state_of(source: Any) -> bytes:
    state = read_generator(source)
    return state if isinstance(state, bytes) else pickle.dumps(state, 5)


def _set_state(source: Any, state: bytes) -> None:
    write_generator(source, state if isinstance(source, torch.Generator) else pickle.loads(state))


class RandomState:
    """What a loader may draw from: the host's global generators, and those that its parts keep."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources: list[Any] = []
        self.add(sources)

    def add(self, sources: Sequence[Any]) -> None:
        self._sources = list({id(source): source for source in (*self._sources, *sources)}.values())

    def of_sources(self) -> list[bytes]:
        return list(map(_state_of, self._sources))

    def set_sources(self, states: list[bytes]) -> None:
        for source, state in zip(self._sources, states, strict=False):
            _set_state(source, state)

    def get(self) -> Any:
        return generators.host_state(), self.of_sources()

    def set(self, state: Any) -> None:
        generators.set_state(state[0])
        self.set_sources(state[1])

    @contextmanager
    def lent(self, state: Any = None) -> Iterator[None]:
        """Inside, the generators go on from `state`, if there is one. Afterwards they are as they were before."""
        before = self.get()
        if state is not None:
            self.set(state)
        try:
            yield
        finally:
            self.set(before)


Changes = dict[tuple[int, str], bytes]


class LoaderAttributes:
    """The small plain attributes of a loader's parts, such as a count of epochs or a list that is shuffled in place.

    Only those that have changed since the loader was wrapped are saved, so a relaunch keeps its own settings.
    """

    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners
        self._skipped: set[tuple[int, str]] = set()
        self._first = self._read()

    def _read(self) -> Changes:
        found = {}
        for number, owner in enumerate(self._owners):
            for name, value in _attributes(owner).items():
                if (key := (number, name)) in self._skipped:
                    continue
                if (data := _packed(value)) is None:
                    self._skipped.add(key)
                else:
                    found[key] = data
        return found

    def changes(self) -> Changes:
        return {key: data for key, data in self._read().items() if self._first.get(key) != data}

    def set(self, changes: Changes) -> None:
        for (number, name), data in {**dict.fromkeys(self.changes()), **changes}.items():
            if number >= len(self._owners):
                continue
            own = _attributes(self._owners[number])
            if (wanted := data or self._first.get((number, name))) is not None:
                # In place, since workers may share its memory; but not what it holds, which other attributes may share.
                own[name] = fill_if_alike(own.get(name), _unpacked(wanted), is_foreign=lambda _: True)
            elif hasattr(type(self._owners[number]), name):  # it shadows the value that the class starts with
                del own[name]


def _packed(value: Any) -> bytes | None:
    """Equal bytes for equal values. None for a value that is not plain, or is large."""
    if type(value) is torch.Tensor or type(value).__module__ == "numpy":
        small = getattr(value, "nbytes", _MOST_BYTES + 1) <= _MOST_BYTES and getattr(value, "dtype", object) != "O"
        return b"p" + smallstate.dumps(value, lambda _: False)[0] if small else None
    if not _is_small_and_plain(value):
        return None
    data = marshal.dumps(value, 2)  # the last version whose bytes do not depend on counts of references
    return b"m" + data if len(data) <= _MOST_BYTES else None


def _is_small_and_plain(value: Any) -> bool:
    found = [value]
    for item in found:
        if type(item) in (list, tuple, set, dict):
            if len(found) + len(item) > _MOST_ITEMS:
                return False
            found += [*item, *item.values()] if isinstance(item, dict) else item
        elif type(item) not in (int, float, bool, type(None)) and not (type(item) is str and len(item) <= _MOST_BYTES):
            return False
    return True


def _unpacked(data: bytes) -> Any:
    return marshal.loads(data[1:]) if data.startswith(b"m") else load_plain(data[1:])
