"""An unchanged Lightning script that trains a head on a frozen base, and thaws one layer of it at step 4."""

import lightning.pytorch as pl
import torch
from planted import digest, note, point
from torch import nn
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).requires_grad_(False)
        self.head = nn.Linear(256, 1)

    def training_step(self, batch, index):
        point("forward", self.global_step + 1)
        self.base[3].requires_grad_(self.global_step >= 3)
        return self.head(self.base(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


torch.manual_seed(0)
model = Model()
quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}
pl.Trainer(accelerator="cpu", max_steps=6, **quiet).fit(model, DataLoader(torch.randn(16, 256), 2))
note(final=digest(model))
