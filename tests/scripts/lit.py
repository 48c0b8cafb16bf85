"""An ordinary Lightning script, with all that decides its course. It does not import safelaunch."""

import importlib
import os
import random
from datetime import timedelta

import numpy as np
import torch
import torchmetrics
from planted import CONFIG, RANK, digest, note, point
from torch import nn
from torch.utils.data import DataLoader, Dataset

if CONFIG.get("package") == "pytorch_lightning":
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

callbacks = importlib.import_module(f"{pl.__name__}.callbacks")


class Samples(Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x, self.y = torch.randn(size, 8, generator=generator), torch.randn(size, 1, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.rand(8), self.y[index]


class Data(pl.LightningDataModule):
    served = 0

    def train_dataloader(self):
        return DataLoader(Samples(64), 4, shuffle=True, **CONFIG.get("loader", {}))

    def val_dataloader(self):
        return DataLoader(Samples(16), 4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.served += self.trainer.training
        return batch

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Diary(pl.Callback):
    """Its state is every hook that must run exactly once."""

    def __init__(self):
        self.entries = []

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = list(state["entries"])

    def on_train_epoch_start(self, trainer, model):
        self.entries.append(("start", trainer.current_epoch))

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.entries.append(("validated", trainer.global_step, trainer.callback_metrics["val_loss"].item()))

    def on_train_epoch_end(self, trainer, model):
        point("epoch_end", trainer.global_step)
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        self.entries.append(("end", trainer.current_epoch, sorted(metrics.items())))

    def on_train_end(self, trainer, model):
        self.entries.append(("done", trainer.global_step))

    def on_exception(self, trainer, model, exception):
        point("on_exception")


class Model(pl.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1))
        self.error = torchmetrics.MeanAbsoluteError()
        self.batches = 0

    def configure_model(self):
        if CONFIG.get("sharded"):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        self.batches += 1
        x, y = batch
        prediction = self.net(x * (1 + 0.1 * (np.random.randn() + random.random() + 1 / self.batches)))
        self.error(prediction, y)
        self.log("error", self.error, on_step=False, on_epoch=True)
        loss = nn.functional.mse_loss(prediction, y)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def training_step(self, batch, index):
        loss = self.loss(batch)
        point("last_batch" if index % 2 else "first_batch", self.global_step + 1)
        return loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        note(step=self.global_step + 1)

    def validation_step(self, batch, index):
        if index == 1 and not self.trainer.sanity_checking:
            point("validation", self.global_step)
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches"] = self.batches

    def on_load_checkpoint(self, checkpoint):
        self.batches = checkpoint["batches"]

    def configure_optimizers(self):
        if CONFIG.get("zero"):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.05)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {
                "scheduler": schedulers.ExponentialLR(optimizer, 1 - 1 / self.trainer.estimated_stepping_batches),
                "interval": "step",
            },
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9), "monitor": "val_loss"},
        ]


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(8, 1)

    def training_step(self, batch, index):
        first, second = self.optimizers()
        step = self.global_step + 2
        for optimizer in (first, second):
            loss = self.loss(batch) + self.critic(batch[0]).square().mean()
            point("first_batch" if optimizer is first else "between", step)
            self.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        note(step=self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.05), torch.optim.SGD(self.critic.parameters(), 0.1, 0.9)


def fit(model, **settings):
    diary, data = Diary(), Data()
    best = callbacks.ModelCheckpoint(monitor="val_loss", **CONFIG.get("model_checkpoint", {}))
    # It stops after the fourth epoch, by a count that must survive every restart.
    chosen = [diary, best, callbacks.EarlyStopping("val_loss", min_delta=100.0, patience=3)]
    if CONFIG.get("on_exception"):
        chosen.append(callbacks.OnExceptionCheckpoint("."))
    if CONFIG.get("averaging"):
        chosen.append(callbacks.WeightAveraging())
    if CONFIG.get("by_hand") is not None:
        chosen.append(importlib.import_module("safelaunch.handlers").SafeLaunchCallback(**CONFIG["by_hand"]))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=pl.strategies.ModelParallelStrategy(2, 1)
        if CONFIG.get("sharded")
        else pl.strategies.DDPStrategy(timeout=timedelta(seconds=CONFIG.get("timeout", 1800))),
        accumulate_grad_batches=2 if model.automatic_optimization else 1,
        callbacks=chosen,
        logger=pl.loggers.CSVLogger("."),
        log_every_n_steps=1,
        enable_progress_bar=CONFIG.get("progress_bar", False),
        enable_model_summary=False,
        **{"max_epochs": 6, **settings, **CONFIG.get("trainer", {})},
    )
    try:
        trainer.fit(model, datamodule=data, ckpt_path=CONFIG.get("ckpt_path"))
    except Exception:
        if CONFIG.get("own_handler"):
            trainer.save_checkpoint("own.ckpt")
        if not CONFIG.get("catch"):
            raise
    optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers]
    note(diary=diary.entries, best=best.best_model_path)
    return [model, optimizers, diary.entries, data.served, model.batches, best.best_model_score, trainer.global_step]


pl.seed_everything(0, verbose=False)
model = TwoOptimizers() if CONFIG.get("manual") else Model()
pl.seed_everything(RANK + 1, verbose=False)
results = [digest(fit(model, max_epochs=1))] if CONFIG.get("twice") else []
if results:
    CONFIG["faults"] = CONFIG.get("second_faults", [])
note(final=digest([*results, fit(model), torch.rand(1)]))
