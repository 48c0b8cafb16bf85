"""Data that is made anew in every second epoch, and a checkpoint hook with side effects."""

import lightning.pytorch as pl
import torch
from planted import CONFIG, RANK, digest, meeting_point, note
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return (value + torch.rand(1) for value in self.values[RANK::2])


class Counting(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return (batch + self.passes for batch in super().__iter__())


LOADERS = {
    "stream": lambda values: StatefulDataLoader(Stream(values), batch_size=2),
    "stateful": lambda values: StatefulDataLoader(values, batch_size=2, shuffle=True),
    "subclass": lambda values: Counting(values, batch_size=2, shuffle=True),
    "tensor": lambda values: values[RANK::2].reshape(3, 2, 1),
}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen, self.saves = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1)), [0], 0

    def train_dataloader(self):
        return LOADERS[CONFIG["data"]](torch.randn(12, 1) + self.current_epoch)

    def training_step(self, batch):
        meeting_point("step", self.global_step + 1)
        self.seen.append(batch.tolist())
        return self.net(batch).square().mean()

    def on_save_checkpoint(self, checkpoint):
        self.saves += 1
        note(saved=self.global_step)
        checkpoint.update(seen=self.seen, saves=self.saves)

    def on_load_checkpoint(self, checkpoint):
        self.seen, self.saves = checkpoint["seen"], checkpoint["saves"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


pl.seed_everything(0, verbose=False)
options = {"logger": False, "enable_progress_bar": False, "reload_dataloaders_every_n_epochs": 2}
pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=5, **options).fit(model := Model())
note(final=digest([model, model.seen, model.saves]))
