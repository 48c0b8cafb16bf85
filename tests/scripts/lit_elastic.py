"""`elastic.py` as an unchanged Lightning script."""

import os
import time

import lightning.pytorch as pl
import torch
from planted import CONFIG, digest, point, shout
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(pl.LightningModule):
    start = None

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 12), nn.Dropout(0.2), nn.Linear(12, 1))

    def training_step(self, batch, index):
        indices, x = batch
        if self.start is None:
            self.start = self.global_step
            shout(start=self.start)
        if self.global_step > self.start:
            shout(step=self.global_step, done=self.global_step - self.start, ranks=self.trainer.world_size)
        shout(step=self.global_step + 1, epoch=self.current_epoch, samples=indices.tolist())
        point("early", self.global_step + 1 - self.start)
        time.sleep(0.03)
        return (self.layers(x) - x[:, :1]).square().mean()

    def on_train_epoch_end(self):
        told = self.trainer.strategy.broadcast(os.path.exists("finish"))
        self.trainer.should_stop = told and self.current_epoch >= 1

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
model, data = Model(), TensorDataset(torch.arange(CONFIG["samples"]), torch.randn(CONFIG["samples"], 5))
quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}
trainer = pl.Trainer(accelerator="cpu", devices=1, num_nodes=4, max_epochs=10**6, **quiet)
trainer.fit(model, DataLoader(data, 3, shuffle=True))
shout(weights=digest(model))
