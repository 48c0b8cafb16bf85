"""An ordinary Lightning script: a character-level language model on Python's own sources.

    safelaunch --nproc_per_node=2 examples/lightning_train.py --fail-at 25

Under torchrun, that failure hangs in OnExceptionCheckpoint's barrier for 30 minutes.
"""

from __future__ import annotations

import argparse
import os
import sysconfig
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader


class LanguageModel(pl.LightningModule):
    def __init__(self, width: int = 64, fail_at: int | None = None) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="fail_at")
        self.fail_at = fail_at
        self.embed = nn.Sequential(nn.Embedding(256, width), nn.Dropout(0.1))
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def loss(self, text: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.recurrent(self.embed(text[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    def training_step(self, text: torch.Tensor) -> torch.Tensor:
        if self.global_step + 1 == self.fail_at and self.global_rank == self.trainer.world_size - 1:
            raise ValueError("a fault that --fail-at planted")
        loss = self.loss(text)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, text: torch.Tensor) -> None:
        self.log("val_loss", self.loss(text), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--fail-at", type=int, metavar="STEP", help="the last rank raises in this step, once")
    arguments = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    source = bytearray(Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes())
    windows = torch.frombuffer(source, dtype=torch.uint8).long().unfold(0, 65, 64)
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= workers else "cpu",
        devices=workers,
        max_steps=arguments.steps,
        log_every_n_steps=10,
        callbacks=[OnExceptionCheckpoint(".")],
    )
    model = LanguageModel(fail_at=arguments.fail_at if first_try else None)
    trainer.fit(model, DataLoader(windows[128:], 16, shuffle=True), DataLoader(windows[:128], 16))


if __name__ == "__main__":
    main()
