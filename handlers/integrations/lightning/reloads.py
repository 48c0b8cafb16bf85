"""Makes a resumed fit's loaders as the undisturbed fit had last made them."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from ...state import generators
from .loops_adapter import Loops


class Reloads:
    """`train_dataloader()` and its kin may depend on the epoch, on random numbers and on the datamodule's state."""

    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self.circumstances: dict[str, bytes] = {}  # of the last call for each stage, pickled

    def load(self, stage: str, make: Callable[[], Any], behind: bool) -> Any:
        """With `behind`, the fit is on its way back to a commit, whose state is put back afterwards."""
        if behind and stage in self.circumstances:
            return self._load_again(make, *pickle.loads(self.circumstances[stage]))
        counters, before, data = pickle.loads(pickle.dumps(self._loops.counters())), generators.host_state(), None
        if self._trainer.datamodule is not None and self._trainer.reload_dataloaders_every_n_epochs:
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # then no commit could save it
                data = pickle.dumps(self._trainer.datamodule.state_dict())
        loader = make()
        self.circumstances[stage] = pickle.dumps((counters, before if generators.moved(before) else None, data))
        return loader

    def _load_again(self, make: Callable[[], Any], counters: Any, random: Any, data: bytes | None) -> Any:
        now = pickle.loads(pickle.dumps(self._loops.counters()))
        self._loops.set_counters(counters, before_epoch_start=False)
        if random is not None:
            generators.set_state(random)
        if data is not None and (state := pickle.loads(data)):
            self._trainer.datamodule.load_state_dict(state)
        try:
            return make()
        finally:
            self._loops.set_counters(now, before_epoch_start=False)
