"""Common habits of Lightning scripts, all at once. Each would spoil a resume that knew only Lightning's checkpoint."""

import lightning.pytorch as pl
import torch
import torchmetrics
from planted import CONFIG, digest, note, point
from torch import nn
from torch.utils.data import DataLoader, random_split


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.backbone, optimizer)


class Tally(pl.Callback):
    """Large state that an epoch's start resets, and a fit of its own inside a hook."""

    table = torch.zeros(200, 100)

    def state_dict(self):
        return {"table": self.table}

    def load_state_dict(self, state):
        self.table = state["table"]

    def on_train_epoch_start(self, trainer, model):
        self.table = torch.zeros(200, 100)

    def on_train_batch_end(self, *_):
        self.table += 1

    def on_train_epoch_end(self, trainer, model):
        model.history.append(self.table.mean())
        if trainer.current_epoch == 0:
            pl.Trainer(max_steps=1, barebones=True).fit(Probe(), DataLoader(torch.ones(1, 1)))


class Probe(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Model(pl.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = nn.Linear(2, width), nn.Linear(width, 1)
        self.unused = torch.compile(nn.Linear(1, 1), backend="eager")
        self.outputs, self.history, self.seen = [], [], torchmetrics.CatMetric()

    def train_dataloader(self):
        return DataLoader(random_split(torch.arange(16.0).view(8, 2) / 9, [4, 4])[0])

    def val_dataloader(self):
        return DataLoader(random_split(torch.arange(16.0).view(8, 2) / 9, [2, 6])[0])

    def training_step(self, batch):
        point("step", self.global_step + 1)
        self.outputs.append(loss := self.head(self.backbone(batch)).square().sum())
        self.seen.update(batch.sum())
        return loss

    def validation_step(self, batch):
        point("validation", self.global_step)
        self.log("score", batch.sum() + self.head.bias.sum())

    def on_train_epoch_end(self):
        self.history += [torch.stack(self.outputs).mean().detach(), self.seen.compute()]
        self.history.append(self.trainer.callback_metrics["score"])
        self.outputs.clear()
        self.seen.reset()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["score"] = self.trainer.callback_metrics["score"]  # not there in the first epoch

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["hyper_parameters"] == {"width": 3}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)] if CONFIG.get(
            "average"
        ) else []


if __name__ == "__main__":
    pl.seed_everything(0, verbose=False)
    model = Model()
    callbacks = (
        [pl.callbacks.StochasticWeightAveraging(0.05, 2, 2, device=None)]
        if CONFIG.get("average")
        else [Thaw(), Tally()]
    )
    pl.Trainer(accelerator="cpu", max_epochs=4, callbacks=callbacks, enable_progress_bar=False).fit(model)
    note(final=digest([model, model.history]))
    if CONFIG.get("load"):
        Model.load_from_checkpoint(CONFIG["load"])
