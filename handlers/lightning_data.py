"""The position of a Lightning fit in its training data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from safelaunch.messages import FREE
from safelaunch.saved import Saved

from .link import remark
from .loader import ResumableLoader
from .passes import Pass, Passes, passes_over
from .slots import Slot


class _StandIn:
    def __init__(self, slot: TrainDataSlot, number: int, loader: Any) -> None:
        self._slot, self._number, self._loader = slot, number, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._slot.open(self._number, self._loader)


class TrainDataSlot(Slot):
    """The position of each training loader. Lightning sets the epoch, and says when one ends."""

    kind = "train data"

    def __init__(self, name: str, trainer: Any, seed_batches: bool) -> None:
        super().__init__(name)
        self.mid_epoch = False
        self.drawn_anew = False  # a reloaded loader was made with random numbers
        self.replaying: set[int] = set()
        self._trainer, self._seed_batches = trainer, seed_batches
        self._passes: dict[int, Passes] = {}
        self._at: dict[int, Pass] = {}
        self._unplaceable: set[str] = set()

    def stand_ins(self, loaders: list[Any]) -> list[Any]:
        result = []
        for number, loader in enumerate(loaders):
            seeded = self._seed_batches
            if isinstance(loader, ResumableLoader):
                inner = loader._tracker.passes
                loader, seeded = inner.loader, inner.seed_batches
            if not isinstance(loader, DataLoader) or not _has_length(loader):
                self._unplaceable.add(type(getattr(loader, "dataset", loader)).__name__)
                remark(self._unplaceable_text())
                result.append(loader)
                continue
            if number not in self._passes:
                self._passes[number], self._at[number] = passes_over(loader, seeded), Pass(0)
            elif self._passes[number].loader is not loader:
                self._passes[number].adopt(loader)
            result.append(_StandIn(self, number, loader))
        return result

    def _unplaceable_text(self) -> str:
        return (
            f"the training data ({', '.join(sorted(self._unplaceable))}) is no DataLoader with a length, so it cannot "
            "be positioned: a resumed epoch reads it from its start, and sees those batches twice"
        )

    def open(self, number: int, loader: Any) -> Iterator[Any]:
        passes, replay = self._passes[number], number in self.replaying
        self.replaying.discard(number)
        this = self._at[number] = self._at[number].again() if replay else Pass(self._trainer.current_epoch)
        return passes.open(this, replay=replay)

    def batches_done(self) -> int | None:
        """Where the epoch stands if it has been dealt out again to another number of ranks."""
        return next((at.taken for at in self._at.values() if at.deal is not None), None)

    def caveat(self) -> str | None:
        if self._unplaceable and self.mid_epoch:
            return self._unplaceable_text()
        if self.drawn_anew and self.mid_epoch:
            return "train_dataloader() draws random numbers at each reload, so a resumed epoch may get other data"
        caveats = (passes.caveat("train_dataloader") for passes in self._passes.values())
        caveat = next(filter(None, caveats), None)
        if caveat is not None:
            remark(f"{caveat}; after a resume the rest of the epoch gets other random numbers")
        persistent = any(passes.loader.persistent_workers for passes in self._passes.values())
        return caveat if self.mid_epoch or persistent else None

    def tie(self) -> int:
        return max((passes.tie() for passes in self._passes.values()), default=FREE)

    def capture(self) -> Any:
        return self.mid_epoch, {number: passes.capture(self._at[number]) for number, passes in self._passes.items()}

    def capture_own(self) -> Any:
        return {number: passes.capture_own(self._at[number]) for number, passes in self._passes.items()}

    def comparable(self) -> Any:
        return {number: self._at[number].outline() for number in self._passes}

    def position(self, saved: Saved) -> None:
        """Once Lightning has made its loaders."""
        (self.mid_epoch, shared), own = saved.shared[self.name], self._own(saved)
        for number in self._passes.keys() & shared.keys():
            state = shared[number] if self.mid_epoch else (*shared[number][:2], True, *shared[number][3:])
            self._at[number] = self._passes[number].restore("train_dataloader", state, own.get(number), saved.resized)
        self.replaying = set(self._passes.keys() & shared.keys()) if self.mid_epoch else set()

    def _own(self, saved: Saved) -> Any:
        return saved.borrowed.get(self.name, saved.own.get(self.name, {}))

    def reapply(self, saved: Saved) -> None:
        for number, own in self._own(saved).items():
            if number in self._passes:
                self._passes[number].reapply(own)


def _has_length(loader: Any) -> bool:
    """Without one, Lightning reads a batch ahead to learn where the epoch ends."""
    try:
        return math.isfinite(len(loader))
    except (TypeError, NotImplementedError):
        return False
