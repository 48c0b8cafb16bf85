"""What tells one call of `train` from another, and the arguments that bear on its results."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ...resume.lineage import ProtectCall
from ...settings.data import loader_facts

# Those of the optimizer are compared with the optimizer, which a checkpoint restores.
_LIMITS = (
    *("max_steps", "num_train_epochs", "gradient_accumulation_steps", "max_grad_norm", "seed", "data_seed"),
    *("lr_scheduler_type", "warmup_steps", "warmup_ratio", "fp16", "bf16", "label_smoothing_factor"),
    *("dataloader_drop_last", "neftune_noise_alpha", "metric_for_best_model"),
)
_TELLING = ("learning_rate", "weight_decay", "seed", "per_device_train_batch_size", "output_dir")


def describing(trainer: Any) -> dict[str, object]:
    """The optimizer and the loader are yet to be made."""
    found: dict[str, object] = {"model": trainer.model, "args": {n: getattr(trainer.args, n, None) for n in _TELLING}}
    if not isinstance(dataset := trainer.train_dataset, IterableDataset) and dataset is not None:
        with contextlib.suppress(Exception):
            found["data"] = DataLoader(dataset)
    return found


def completed(call: ProtectCall, trainer: Any, loader: Any) -> ProtectCall:
    """The call, with the settings that no checkpoint restores."""
    values = {name: getattr(trainer.args, name, None) for name in _LIMITS}
    facts = {f"args.{name}": str(getattr(value, "value", value)) for name, value in values.items()}
    return replace(
        call, surroundings=replace(call.surroundings, facts=facts | loader_facts("train_dataloader", loader))
    )
