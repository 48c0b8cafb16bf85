"""Iterations over a loader that keeps its own place."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import pickle
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import Dataset

from safelaunch.messages import IRREPLACEABLE

from ..control.remarks import not_exact
from ..state.kinds import has_state_dict
from . import loader_adapter as adapter
from .batches import Feed, StatefulCursor
from .passes import Iteration, Pass, Passes, refuse_resize


class StatefulPasses(Passes):
    """A loader that keeps its own place, as torchdata's and litdata's do."""

    _loaded = False

    def _remembers(self, part: Any) -> bool:
        return part is not self.loader and not isinstance(part, Dataset)

    def _iterate(self, this: Pass, beside: bool) -> Iteration:
        if self._loaded and not beside:
            self._loaded = False
            adapter.forget_loaded_place(self.loader)
        if self._owes_workers and not beside:  # they start late, on a seed that is given back
            self._owes_workers = False
            return Iteration(self.loader, lambda: self._setting(False, self.random.lent), this.take)
        return super()._iterate(this, beside)

    @property
    def _starts_lazily(self) -> bool:
        """Whether the loader makes torch's iterator only at its first batch, as litdata does."""
        return inspect.isgeneratorfunction(type(self.loader).__iter__)

    def _prepare_workers(self, running: bool) -> None:
        if not self._starts_lazily and self._owes_workers:
            super()._prepare_workers(running)

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        assert this.state is not None
        self._load(this.state)
        if adapter.loaded_an_epochs_end(self.loader):
            return iter(())
        self._owes_workers = False
        seeded = functools.partial(self.random.lent, this.start) if self._starts_lazily else nullcontext
        return Iteration(self.loader, lambda: self._setting(False, seeded), this.take)

    def _load(self, state: bytes) -> None:
        self.loader.load_state_dict(pickle.loads(state))
        self._loaded = True

    def _random_workers(self, name: str) -> str:
        return f"the workers of `{name}` draw from the global generators, which its state does not hold"

    def tie(self) -> int:
        return IRREPLACEABLE

    def _state(self, at: Pass) -> bytes | None:
        # Asking a loader that has not begun would make it begin.
        return at.state or (pickle.dumps(self.loader.state_dict(), 5) if at.opened or at.taken else None)

    def freeze(self, this: Pass) -> Pass:
        return dataclasses.replace(this, state=self._state(this))

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        refuse_resize(name, resized)
        at = super().restore(name, shared, own, resized)
        at.state = own[6] if own[6] is None or isinstance(own[6], bytes) else pickle.dumps(own[6], 5)
        if (own[0], own[1]) != (at.epoch, at.taken):
            at.epoch, at.taken = own[0], own[1]
            not_exact(f"a rank had not recorded where `{name}` was, and will see one step's batches again")
        if at.over and at.state is not None:
            self._end_epoch(at.state)
        return at

    def _end_epoch(self, state: bytes) -> None:
        """Give the loader what it carries into the next epoch, without making it go on with this one."""
        if not adapter.is_torchdata(self.loader):
            self._load(state)
        elif keeps_state(self.loader.dataset) or keeps_state(self.loader, 1):
            self._load(state)
            with self.unnoticed(), self._setting(False):
                adapter.start_workers(self.loader)  # torchdata passes a state on only as it makes an iterator


class SkippingPasses(StatefulPasses):
    """torchdata's loader over a map-style dataset, when neither that nor the sampler has a state of its own.

    torchdata would start the sampler several times as it loads, and one that draws at each start gives another order.
    """

    def _state(self, at: Pass) -> bytes | None:
        return at.state  # only from a checkpoint of the first release

    def _prepare_workers(self, running: bool) -> None:
        Passes._prepare_workers(self, running)

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        if this.opened is None and this.state is not None:
            return super()._iterate_again(this, beside)
        feed, cursor = Feed(self._sampler), StatefulCursor(self._sampler, self.random, None)
        # Workers are sent their first indices as they start.
        cursor.replay(None if self.loader.num_workers else this.start, skip=this.taken)
        with feed.serving(cursor):
            iteration = Iteration(self.loader, lambda: self._setting(beside, **feed.attributes(self.loader)), this.take)
            cursor.begin()
        return iteration


def keeps_state(value: Any, definitions_above: int = 0) -> bool:
    """Whether it has a `state_dict`, and more than `definitions_above` of its classes define one."""
    definitions = sum("state_dict" in vars(kind) for kind in type(value).__mro__)
    return definitions > definitions_above and has_state_dict(value)
