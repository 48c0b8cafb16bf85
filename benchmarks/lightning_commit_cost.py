"""What protection adds to a 50 ms Lightning step with 150 parameter tensors, as those tensors grow.

It is the time of a whole turn of the loop less the training step's own, with protection and with --no-lightning.
"""

import os
import sys
import time
from statistics import median

from common import run, stamp, verdict

STEP_SECONDS, STEPS, TENSORS = 0.05, 150, 150


def workload(width):
    import lightning.pytorch as pl
    import torch
    from torch import nn

    filler, overheads = torch.randn(256, 256), []

    class Timed(torch.optim.AdamW):
        def step(self, closure):
            loss = closure()  # the gate is entered as this returns
            began = time.perf_counter()
            super().step()
            model.own += time.perf_counter() - began
            return loss

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(TENSORS // 2)))
            self.turn, self.own = None, 0.0

        def training_step(self, batch):
            now = time.perf_counter()
            if self.turn is not None:
                overheads.append(now - self.turn - self.own)
            self.turn, rest = now, self.own - getattr(self, "forward_seconds", 0.0)
            loss = self.net(batch).sum()
            while time.perf_counter() - now < STEP_SECONDS - rest:
                filler @ filler
            self.own = self.forward_seconds = time.perf_counter() - now
            self.log("loss", loss)
            return loss

        def backward(self, loss):
            began = time.perf_counter()
            loss.backward()
            self.own += time.perf_counter() - began

        def optimizer_zero_grad(self, epoch, index, optimizer):
            began = time.perf_counter()
            optimizer.zero_grad()
            self.own += time.perf_counter() - began

        def configure_optimizers(self):
            optimizer = Timed(self.parameters(), lr=1e-6)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = Model()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, enable_progress_bar=False, logger=pl.loggers.CSVLogger("."))
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(STEPS * 4, width), 4, shuffle=True))
    stamp("overhead", seconds=median(overheads))


def overhead(width, *flags):
    return run("safelaunch", 1, "lightning_commit_cost.py", width, flags=flags)[1][0]["seconds"]


if __name__ == "__main__":
    if "RANK" in os.environ:
        workload(int(sys.argv[1]))
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        for width in (16, 256, 512):
            added = overhead(width) - overhead(width, "--no-lightning")
            share, size = added / STEP_SECONDS, TENSORS // 2 * width * (width + 1) * 4 / 2**20
            print(
                f"{size:6.1f} MiB of parameters: {added * 1e3:.3f} ms, "
                f"{share:.2%} of 50 ms (2% {verdict(share <= 0.02)})"
            )
