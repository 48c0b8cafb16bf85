"""The position of a Lightning fit in its training data."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safelaunch.messages import FREE
from safelaunch.saved import Saved

from ...control.remarks import remark
from ...data.loader import ResumableLoader
from ...data.pass_kinds import passes_over
from ...data.passes import Pass, Passes
from ...data.trail import Trail
from ...slots.base import Slot
from . import lightning_adapter as adapter
from .checkpoint_file import TRAIN_DATA


class _Source:
    """One of the fit's training loaders."""

    def __init__(self, passes: Passes) -> None:
        self.passes, self.trail = passes, Trail(passes)
        self.at = self.place = Pass(0)  # where its iteration is, and how far the commits have used it
        self.replays = False
        self.leaves_out = 0  # while Lightning is passing over batches, how many more at most

    def open(self, epoch: int, reads_ahead: bool) -> Iterator[Any]:
        replay, self.replays = self.replays, False
        at = self.at = self.place.again() if replay else Pass(epoch)
        if replay:
            self.trail.resume(at)
            batches = self.passes.open(at, replay=True)
        else:
            batches = self.trail.run(at, lambda: self.passes.open(at, replay=False), reads_ahead)
        gone = 0  # passed over, and yet to be counted by Lightning

        def fetch(_: int) -> Any:
            nonlocal gone
            if not self.leaves_out:
                return self.trail.run(at, batches.__next__, reads_ahead)
            if not (gone := gone or self.trail.leave_out(at, batches, self.leaves_out)):
                raise StopIteration
            gone -= 1
            return None

        return map(fetch, itertools.count())

    def commit(self, ahead: int | None, mid_epoch: bool) -> None:
        self.place = (ahead is not None and self.trail.cut(ahead)) or self.at
        if not mid_epoch:
            self.place = dataclasses.replace(self.at, over=True)
            self.trail.keep(lambda call: False)


class _StandIn:
    def __init__(self, slot: TrainDataSlot, number: int, loader: Any) -> None:
        self._slot, self._number, self._loader = slot, number, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._slot.open(self._number)


class TrainDataSlot(Slot):
    """The position of each training loader. Lightning sets the epoch, and says when one ends."""

    kind = TRAIN_DATA

    def __init__(self, name: str, trainer: Any, seed_batches: bool) -> None:
        super().__init__(name)
        self.mid_epoch = False
        self._trainer, self._seed_batches = trainer, seed_batches
        self._sources: dict[int, _Source] = {}
        self._unplaceable: set[str] = set()
        self._reads_ahead = False

    def stand_ins(self, loaders: list[Any]) -> list[Any]:
        result: list[Any] = []
        # Without a length, Lightning reads a batch ahead to learn where the epoch ends.
        self._reads_ahead = not all(map(_has_length, loaders))
        for number, loader in enumerate(loaders):
            seeded = self._seed_batches
            if isinstance(loader, ResumableLoader):
                inner = loader._tracker.passes
                loader, seeded = inner.loader, inner.seed_batches
            if isinstance(loader, Iterator) and not hasattr(loader, "state_dict"):
                self._unplaceable.add(type(loader).__name__)
                remark(self._unplaceable_text())
                result.append(loader)
                continue
            if number not in self._sources:
                self._sources[number] = _Source(passes_over(loader, seeded))
            elif self._sources[number].passes.loader is not loader:
                self._sources[number].passes.adopt(loader)
            result.append(_StandIn(self, number, loader))
        return result

    def _unplaceable_text(self) -> str:
        return (
            f"the training data ({', '.join(sorted(self._unplaceable))}) is an iterator that can be read only once, so "
            "it cannot be positioned: a resumed fit reads it from its start, and sees those batches twice"
        )

    def open(self, number: int) -> Iterator[Any]:
        return self._sources[number].open(self._trainer.current_epoch, self._reads_ahead)

    @contextmanager
    def leaving_out(self, batches: int) -> Iterator[None]:
        """Inside, Lightning drops the first of as many batches. Unless it reads ahead, it gets None for it."""
        for source in self._sources.values():
            source.leaves_out = 0 if self._reads_ahead else batches
        try:
            yield
        finally:
            for source in self._sources.values():
                source.leaves_out = 0
                if self._reads_ahead:  # or the trail would grow with the skip
                    source.trail.cut(adapter.batches_ahead(self._trainer))

    def commit(self, mid_epoch: bool) -> None:
        self.mid_epoch, ahead = mid_epoch, adapter.batches_ahead(self._trainer) if self._reads_ahead else None
        for source in self._sources.values():
            source.commit(ahead, mid_epoch)

    def batches_done(self) -> int | None:
        """Where the epoch stands if it has been dealt out again to another number of ranks."""
        return next((source.place.taken for source in self._sources.values() if source.place.deal is not None), None)

    def caveat(self) -> str | None:
        if self._unplaceable:
            return self._unplaceable_text()
        caveats = (source.passes.caveat("train_dataloader") for source in self._sources.values())
        caveat = next(filter(None, caveats), None)
        if caveat is not None:
            remark(f"{caveat}; after a resume the rest of the epoch gets other random numbers")
        persistent = any(getattr(s.passes.loader, "persistent_workers", False) for s in self._sources.values())
        return caveat if self.mid_epoch or persistent else None

    def tie(self) -> int:
        return max((source.passes.tie() for source in self._sources.values()), default=FREE)

    def capture(self) -> Any:
        return self.mid_epoch, {number: s.passes.capture(s.place) for number, s in self._sources.items()}

    def capture_own(self) -> Any:
        return {number: source.passes.capture_own(source.place) for number, source in self._sources.items()}

    def comparable(self) -> Any:
        return {number: source.place.outline() for number, source in self._sources.items()}

    def position(self, saved: Saved) -> None:
        """Put each loader at its saved place, once Lightning has made the loaders."""
        (self.mid_epoch, shared), own = saved.shared[self.name], self._own(saved)
        for number in self._sources.keys() & shared.keys():
            source = self._sources[number]
            state = shared[number] if self.mid_epoch else (*shared[number][:2], True, *shared[number][3:])
            source.at = source.place = source.passes.restore("train_dataloader", state, own.get(number), saved.resized)
            source.trail.keep(lambda call: False)
            source.replays = self.mid_epoch

    def _own(self, saved: Saved) -> Any:
        return saved.borrowed.get(self.name, saved.own.get(self.name, {}))

    def reapply(self, saved: Saved) -> None:
        for number, own in self._own(saved).items():
            if number in self._sources:
                self._sources[number].passes.reapply(own)


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False
