"""A Lightning script, with the mistakes that its arguments name. Without them it has followed the drill's advice."""

import sys

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset

from safelaunch.handlers import SafeLaunchCallback

mistakes = set(sys.argv[1:])


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(4)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.warmth = torch.nn.Linear(4, 1), 0

    def training_step(self, x, index):
        self.warmth += 1
        return self.net(x / self.warmth).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Keeper(pl.Callback):
    def state_dict(self):
        return {"warmth": net.warmth}

    def load_state_dict(self, state):
        net.warmth = state["warmth"]


net = Net()
callbacks = [] if "attribute" in mistakes else [Keeper()]
callbacks += [] if "workers" in mistakes else [SafeLaunchCallback(seed_batches=True)]
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet)
trainer.fit(net, DataLoader(Augmented(), 2, shuffle=True, num_workers=1))
