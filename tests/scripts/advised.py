"""A loop for one rank, with the mistakes that its arguments name. Without them it has followed the drill's advice."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from safelaunch.handlers import ResumableLoader, protect
from safelaunch.messages import AGENT_VARIABLE

mistakes = set(sys.argv[1:])


class Augmented(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index + torch.rand(4)


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if "load" not in mistakes:
            self.value = state["value"]


def validate():
    with torch.no_grad():
        model(torch.randn(4))


# A file that says that the work is done.
marker = Path("." if "files" in mistakes else os.environ["SAFELAUNCH_RUN_DIR"], "finished")
if marker.exists():
    sys.exit()

model, average = nn.Sequential(nn.Dropout(), nn.Linear(4, 1)), Average()
optimizer = torch.optim.Adam(
    model.parameters(), 0.02 if "launcher" in mistakes and AGENT_VARIABLE in os.environ else 0.01
)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu")
loader = DataLoader(Augmented(), 2, shuffle=True, num_workers=1)
if "loader" not in mistakes:
    loader = ResumableLoader(loader, seed_batches="workers" not in mistakes)
state = {"count": 0, "ahead": torch.randn(4), "numpy": np.random.default_rng(None if "seed" in mistakes else 0)}
notes = {"starts": 0}
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "loader": loader}
objects |= {"state": state, "average": average, "notes": notes}
guard = protect(**{name: value for name, value in objects.items() if name not in mistakes})

steps = 0 if "start" in mistakes else guard.step
limit = 4 if mistakes & {"start", "files"} else 10
first = True
for _ in range(getattr(loader, "epoch", 0), 2):
    for x in loader:
        if steps == limit:
            break
        notes["starts"] += first and "timer" in mistakes
        first, state["count"] = False, state["count"] + 1
        loss = model(x + state["ahead"] + state["numpy"].random() / state["count"]).square().mean()
        state["ahead"] = torch.randn(4)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        average.value = 0.9 * average.value + 0.1 * loss.detach()
        steps += 1
        if steps == 3 and "validation" not in mistakes:
            validate()
        guard.commit()
        if steps == 3 and "validation" in mistakes:
            validate()
marker.touch()
