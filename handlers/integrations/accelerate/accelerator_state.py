"""What an `Accelerator` keeps from step to step, and a script does not name: its count of batches, and its scaler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safelaunch.saved import Saved

from ...control import link
from ...control.remarks import remark
from ...data.loader import ResumableLoader
from ...slots.base import Slot
from ...state import late
from . import accelerate_adapter as adapter

NAME = "<accelerator>"
_IN_WINDOW = (
    "the script commits an update while Accelerate is accumulating gradients, and a resume from such a commit loses "
    "them; update and commit only `if accelerator.sync_gradients`"
)


class AcceleratorSlot(Slot):
    def __init__(self, accelerators: Sequence[Any], unknown: str | None = None) -> None:
        """`unknown` says why their state cannot be read."""
        super().__init__(NAME)
        self._accelerators, self._unknown = accelerators, unknown

    def capture(self) -> list[dict[str, Any]]:
        return [adapter.read_state(accelerator, late.state_of) for accelerator in self._accelerators]

    def comparable(self) -> Any:
        return self.capture()

    def holds_gradients(self) -> bool:
        return any(map(adapter.is_accumulating, self._accelerators))

    def caveat(self) -> str | None:
        if not self.holds_gradients():
            return self._unknown
        remark(_IN_WINDOW)
        return _IN_WINDOW

    def saved_as(self, saved: Saved) -> list[str]:
        """A checkpoint of a release that did not know Accelerate fits without it."""
        return [self.name] if self.name in saved.kinds else []

    def reapply(self, saved: Saved) -> None:
        for accelerator, state in zip(self._accelerators, saved.shared.get(self.name, ()), strict=False):
            adapter.write_state(accelerator, state)


def slots_for(objects: Sequence[tuple[str, Any]]) -> list[Slot]:
    for name, value in objects:
        if adapter.is_a(value, "DataLoaderStateMixin"):
            _check_bare_loader(name, value)
    values = [value._loader if isinstance(value, ResumableLoader) else value for _, value in objects]
    if not any(map(adapter.is_prepared, values)) and all(adapter.unwrap(value) is value for value in values):
        return []
    if (agent := link.current()) is not None and "accelerate" in agent.welcome.frameworks_off:
        return [AcceleratorSlot([])]  # so that a checkpoint which has that state still fits
    accelerators = adapter.accelerators_of(values)
    missing = next(filter(None, map(adapter.lacks, accelerators)), None)
    if missing is None and accelerators:
        return [AcceleratorSlot(accelerators)]
    why = "the Accelerator cannot be found" if missing is None else f"this version of accelerate has no {missing}"
    remark(text := f"{why}, so a resume starts its gradient scaler and its accumulation window afresh")
    return [AcceleratorSlot([], text)]


def _check_bare_loader(name: str, loader: Any) -> None:
    if not getattr(loader, "use_stateful_dataloader", False):
        raise TypeError(f"`{name}` is a prepared DataLoader, which keeps no place; wrap it in ResumableLoader")
    remark(
        f"the state of `{name}` leaves out its epoch and its shuffle, so a resume may see other batches; "
        "wrap it in ResumableLoader"
    )
