"""A Lightning workload. Rank 1 raises in the tenth step of each of the first FAULTS attempts."""

import os
import sys

import lightning.pytorch as pl
import torch
from common import stamp
from torch import nn

faults, attempt = int(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 256), nn.Linear(256, 1))
        self.steps = 0

    def training_step(self, batch):
        if self.steps == 9 and attempt < faults and self.global_rank == 1:
            stamp("fault", attempt=attempt)
            raise ValueError("planted")
        return self.net(batch).square().mean()

    def on_train_batch_end(self, *_):
        self.steps += 1
        if self.steps == 1:
            stamp("first_step", attempt=attempt, step=self.global_step)
        self.trainer.should_stop = self.steps == 10

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = pl.Trainer(
    accelerator="cpu", devices=2, max_epochs=1, enable_progress_bar=False, logger=pl.loggers.CSVLogger(".")
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4096, 64), 8, shuffle=True))
