"""Wrote the Lightning run directory in `fixtures/`. Its arithmetic is exact, so any machine gets the same numbers."""

import random
import sys

import lightning.pytorch as pl
import torch


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.drawn = torch.nn.Parameter(torch.zeros(2)), 0.0

    def training_step(self, batch):
        if self.global_step == int(sys.argv[1]):
            sys.exit(3)
        self.drawn += random.random()
        return (self.weight * batch).sum()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["drawn"] = self.drawn

    def on_load_checkpoint(self, checkpoint):
        self.drawn = checkpoint["drawn"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.5)


random.seed(0)
model = Model()
trainer = pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2)))
print(model.weight.tolist(), model.drawn)
