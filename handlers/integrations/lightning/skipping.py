"""Passes over the next batches of a fit. Their epoch is then shorter, as if its sampler had left them out."""

from __future__ import annotations

from collections.abc import Callable

from ...control import pulse
from ...data.skipping import Stretch, warn_of_rest
from .data import TrainDataSlot
from .loops_adapter import Loops


class FitSkip:
    def __init__(self, loops: Loops) -> None:
        self.owed = 0
        self._loops, self._stretch = loops, Stretch()

    def owe(self, batches: int) -> None:
        self.owed = batches

    def pass_over(self, data: TrainDataSlot, epoch: int, tell: Callable[[str], None]) -> bool:
        """Before a batch. False if the epoch has none left."""
        loops, gone = self._loops, 0
        index, wanted = loops.handed_out, int(min(self.owed, loops.batches_left))
        try:
            # Lightning's fetcher does the counting, so several loaders cycle and end as they would have.
            while gone < wanted and not loops.data_has_ended:
                with data.leaving_out(wanted - gone):
                    gone += loops.drop_batch()
                pulse.note_move()
        finally:
            self.owed -= gone
            loops.shorten_epoch(loops.left_out + gone)
        self._stretch.add(epoch, index, gone)
        if not self.owed:
            tell(self._stretch.describe("the training data"))
        return not loops.data_has_ended

    def close(self, tell: Callable[[str], None]) -> None:
        """The fit has ended."""
        if self.owed:
            if self._stretch.batches:
                tell(self._stretch.describe("the training data"))
            warn_of_rest(self.owed)
