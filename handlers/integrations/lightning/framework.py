"""Lightning, as the rest of safelaunch sees it. Its entry points add the callback to each `Trainer`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from safelaunch.frameworks import Export, Framework, Unwrapped

from . import lightning_adapter as adapter

if TYPE_CHECKING:
    from safelaunch.saved import Saved
    from safelaunch.weights import ModelSource

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
_FOR_ANY_SCRIPT = (f"{__package__}.logger_memory", f"{__package__}.nodes")
_FOR_A_FIT = (f"{__package__}.callback", "safelaunch.handlers.lightning_entry", "fsspec.implementations.chained")


class Lightning(Framework):
    name = "lightning"
    packages = ("lightning", "pytorch_lightning", "lightning_fabric")
    tested_versions = "2.5 to 2.6"
    protected_by = "fit a Lightning Trainer"
    when_off = "Do not protect a Lightning Trainer unless the script adds our callback."

    def install(self, nodes: int | None) -> None:
        from .logger_memory import watch_new_loggers
        from .nodes import follow_node_count

        watch_new_loggers()
        if nodes is not None:
            follow_node_count(nodes)

    def preloads(self) -> tuple[str, ...]:
        return _FOR_ANY_SCRIPT + (_FOR_A_FIT if any(package in sys.modules for package in adapter.PACKAGES) else ())

    def rank_keepers(self) -> Mapping[str, tuple[str, ...]]:
        return {f"{fabric}.utilities.rank_zero": _RANK_VARIABLES for fabric in adapter.PACKAGES.values()}

    def unwrap(self, value: Any) -> Any:
        return adapter.unwrap_fabric(value)

    def unwrap_loader(self, loader: Any) -> Unwrapped | None:
        return adapter.unwrap_fabric_loader(loader)

    def export(self, saved: Saved) -> Export | None:
        from .checkpoint_file import export

        return export(saved)

    def models(self, saved: Saved) -> Mapping[str, ModelSource] | None:
        from .checkpoint_file import models

        return models(saved)


FRAMEWORK = Lightning()
