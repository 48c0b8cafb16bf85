"""The length and batch size of a loader."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from safelaunch import frameworks

from ..data.loader import ResumableLoader
from ..slots.base import is_script_code

BATCHES = "the number of batches in "  # begins the name of a fact that follows the world size


def loader_facts(name: str, loader: Any) -> dict[str, str]:
    loader = frameworks.unwrap_loader(loader._loader if isinstance(loader, ResumableLoader) else loader).loader
    if not isinstance(loader, DataLoader):
        return {}
    batches = loader.batch_sampler
    facts = {f"{name}.batch_size": str(loader.batch_size or getattr(batches, "batch_size", None))}
    # A stream, or a sampler of the script's, may find its length by going through the data and drawing numbers.
    if not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(Exception):
            facts[f"the number of samples in `{name}`"] = str(len(loader.dataset))  # type: ignore[arg-type]
            sampler = batches.sampler if type(batches) is BatchSampler else batches or loader.sampler
            if not is_script_code(type(sampler)):
                facts[f"{BATCHES}`{name}`"] = str(len(loader.batch_sampler or loader.sampler))  # type: ignore[arg-type]
    return facts
