"""Accelerate, as the rest of safelaunch sees it. It has no loop of its own, so the script or a `Trainer` commits."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from safelaunch.frameworks import Framework

from . import accelerate_adapter as adapter


class Accelerate(Framework):
    name = "accelerate"
    packages = ("accelerate",)
    tested_versions = "1.16"
    protected_by = ""
    when_off = "Do not save an Accelerator's own state, such as its gradient scaler."

    def preloads(self) -> tuple[str, ...]:
        ours = (f"{__package__}.accelerator_state", f"{__package__}.prepared_passes")
        return ours if "accelerate" in sys.modules else ()

    def unwrap(self, value: Any) -> Any:
        return adapter.unwrap(value)

    def expect_loaders(self) -> None:
        adapter.let_prepare_take_resumable_loaders()

    def passes_over(self, loader: Any, seed_batches: bool) -> Any:
        if not adapter.is_a(loader, "DataLoaderStateMixin", "DataLoaderShard", "DataLoaderDispatcher"):
            return None
        from .prepared_passes import passes_over

        return passes_over(loader, seed_batches)

    def added_slots(self, objects: Sequence[tuple[str, Any]]) -> Sequence[Any]:
        if "accelerate" not in sys.modules:
            return ()
        from .accelerator_state import slots_for

        return slots_for(objects)


FRAMEWORK = Accelerate()
