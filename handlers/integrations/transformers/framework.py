"""transformers, as the rest of safelaunch sees it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from safelaunch.frameworks import Export, Framework

from ...startup.importhooks import when_imported
from . import patterns_adapter

if TYPE_CHECKING:
    from safelaunch.saved import Saved

_TRAINER = "transformers.trainer"


class Transformers(Framework):
    name = "transformers"
    packages = ("transformers", "accelerate", "peft", "trl")
    tested_versions = "4.57 to 5.27"
    protected_by = "train with a transformers Trainer"
    when_off = "Do not protect a transformers Trainer."

    def install(self, nodes: int | None) -> None:
        from . import trackers_adapter

        when_imported(_TRAINER, _patch)
        trackers_adapter.install()

    def rehearse(self) -> None:
        when_imported(_TRAINER, _follow)

    def imported_on_use(self) -> tuple[str, ...]:
        """Wherever DeepSpeed is installed, Accelerate imports it to unwrap a model."""
        return ("deepspeed",) if _TRAINER in sys.modules else ()

    def preloads(self) -> tuple[str, ...]:
        return (f"{__package__}.entry",) if _TRAINER in sys.modules else ()

    def fill_caches(self) -> None:
        patterns_adapter.compile_patterns()

    def export(self, saved: Saved) -> Export | None:
        from .exporting import export

        return export(saved, resumable=True)

    def export_model(self, saved: Saved) -> Export | None:
        from .exporting import export

        return export(saved, resumable=False)


def _patch(module: Any) -> None:
    from . import entry

    entry.patch(module)


def _follow(module: Any) -> None:
    from . import rehearsal_adapter

    rehearsal_adapter.follow(module)


FRAMEWORK = Transformers()
