"""The soak's workload. It trains until it is stopped, and notes digests of all its state around every step."""

import functools
import itertools
import os
import random
import re
import signal
import sys
import threading
import time

import numpy as np
import planted
import torch
import torch.distributed as dist
import xxhash
from planted import CONFIG, RANK
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect
from safelaunch.handlers.control import link

# The attempt's number in the run. The count of restarts begins anew with a launch, and the events may be stalled.
WELCOME = link.current().welcome
shout = functools.partial(planted.shout, attempt=int(re.findall(r"attempt-(\d+)", WELCOME.error_file)[-1]))


class Planted(BaseException):
    """It can surface anywhere, and no `except Exception` on the way may take it for its own."""


def raises(*_):
    raise Planted("the soak's exception")


def again(unraisable):
    """It surfaced in a destructor."""
    number = signal.SIGUSR1 if unraisable.exc_type is Planted else signal.SIGUSR2
    threading.Timer(0.01, os.kill, (os.getpid(), number)).start()


def marks(model, optimizer, scheduler):
    tensors = [
        *model.parameters(),
        *(value for p in model.parameters() for value in optimizer.state.get(p, {}).values()),
    ]
    local = (getattr(tensor, "_local_tensor", tensor).detach().numpy().tobytes() for tensor in tensors)
    settings = repr((optimizer.param_groups[0]["lr"], scheduler.last_epoch)).encode()
    chance = (
        torch.get_rng_state().numpy().tobytes()
        + repr((hash(random.getstate()[1]), hash(tuple(np.random.get_state()[1])), np.random.get_state()[2])).encode()
    )
    return {"state": xxhash.xxh3_64_hexdigest(b"".join([*local, settings])), "chance": xxhash.xxh3_64_hexdigest(chance)}


def loss_of(model, x):
    time.sleep(0.01)
    return (model(x * (1 + random.random() + np.random.rand())) - x[:, :1]).square().mean()


def optimize(parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0.01, foreach=False)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def parts():
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(CONFIG["samples"]), torch.randn(CONFIG["samples"], 5))
    model = nn.Sequential(nn.Linear(5, 48), nn.Dropout(0.2), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1))
    sampler = DistributedSampler(data, int(os.environ["WORLD_SIZE"]), RANK)
    torch.manual_seed(RANK + 1)
    return model, DataLoader(data, 3, sampler=sampler, generator=torch.Generator())


def plain():
    dist.init_process_group("gloo")
    model, loader = parts()
    if CONFIG["mode"] == "fsdp2":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=dist.get_world_size() > 2)
    optimizer, scheduler = optimize(model.parameters())
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=(loader := ResumableLoader(loader)))
    shout(start=(start := guard.step))
    for epoch in itertools.count(loader.epoch):
        for indices, x in loader:
            step = guard.step + 1
            shout(step=step, epoch=epoch, samples=indices.tolist(), **marks(model, optimizer, scheduler))
            loss_of(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            shout(after=step, **marks(model, optimizer, scheduler))
            guard.commit()
            shout(step=step, done=step - start)


def lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        start = None

        def marks(self):
            return marks(self.model, self.trainer.optimizers[0], self.lr_schedulers())

        def training_step(self, batch, index):
            if self.start is None:
                self.start = self.global_step
                shout(start=self.start)
            elif self.global_step > self.start:
                shout(step=self.global_step, done=self.global_step - self.start)
            shout(step=self.global_step + 1, epoch=self.current_epoch, samples=batch[0].tolist(), **self.marks())
            return loss_of(self.model, batch[1])

        def on_train_batch_end(self, *arguments):
            shout(after=self.global_step, **self.marks())

        def configure_optimizers(self):
            optimizer, scheduler = optimize(self.parameters())
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    module = Module()
    module.model, loader = parts()
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"), False)
    strategy = "ddp_find_unused_parameters_true"
    trainer = pl.Trainer(
        accelerator="cpu", devices=int(os.environ["LOCAL_WORLD_SIZE"]), strategy=strategy, max_epochs=-1, **quiet
    )
    trainer.fit(module, loader)


def run(workload):
    torch.set_num_threads(1)
    signal.signal(signal.SIGUSR1, raises)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(3))
    sys.unraisablehook = again
    shout(pid=os.getpid(), parent=os.getppid(), loads=WELCOME.resume and os.path.basename(WELCOME.resume[-1]))
    workload()


if __name__ == "__main__":
    run(lightning if CONFIG["mode"] == "lightning" else plain)
