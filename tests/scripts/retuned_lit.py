"""A fit whose schedule follows `estimated_stepping_batches`. It prints the rate of each step."""

import os
import sys

import lightning.pytorch as pl
import torch

steps, lr, samples, patience = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
failing = [*os.environ.get("FAIL_IN", "").split(), *[0] * 9][int(os.environ["TORCHELASTIC_RESTART_COUNT"])]


class Model(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        assert self.global_step + 1 != int(failing), "planted"
        print(self.global_step, self.optimizers().param_groups[0]["lr"])
        return self.weight * 1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(samples))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


stopper = pl.callbacks.EarlyStopping("nothing", patience=patience, strict=False)
pl.Trainer(accelerator="cpu", max_steps=steps, barebones=True, callbacks=[stopper]).fit(Model(lr))
print("patience", stopper.patience)
