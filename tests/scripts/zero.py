"""A plain DeepSpeed loop, with the engine's own loader and scheduler. An epoch ends inside an accumulation window."""

import contextlib
from unittest import mock

import torch
from planted import ATTEMPT, CONFIG, RANK, note, point
from torch import nn
from torch.utils.data import TensorDataset
from zero_engine import configuration, deepspeed, dtype, each_variant, finish, overflow, plant_in_step

from safelaunch.handlers import ResumableLoader, protect

OPTIMIZERS = {"torch": torch.optim.AdamW, "offloaded": deepspeed.ops.adam.DeepSpeedCPUAdam}


class Net(nn.Module):
    """It has frozen and tied weights, a buffer that differs by rank, and sizes that no world size divides."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(7, 9).requires_grad_(False)
        self.first, self.second, self.head = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 1)
        self.second.weight = self.first.weight
        self.register_buffer("mean", torch.zeros(9))

    def forward(self, x, y):
        hidden = self.first(self.frozen(x)).tanh()
        self.mean.lerp_(hidden.detach().mean(0).to(self.mean), 0.1)
        hidden = nn.functional.dropout(self.second(hidden - self.mean.to(hidden)), 0.2)
        return nn.functional.mse_loss(self.head(hidden).float(), y)


def without(name):
    """As if this version of DeepSpeed had no such method."""
    return contextlib.nullcontext() if name is None else mock.patch.object(deepspeed.DeepSpeedEngine, name, property())


def main():
    name = CONFIG.get("name", "only")
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(40, 7, generator=generator).to(dtype()), torch.randn(40, 1, generator=generator))
    # A later attempt starts from other weights, so any that are not restored will show.
    torch.manual_seed(ATTEMPT - CONFIG.get("first_attempt", 0))
    model = Net()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        model=model,
        optimizer=OPTIMIZERS[CONFIG.get("optimizer", "torch")](groups, 0.02),
        training_data=data,
        config=configuration(
            train_micro_batch_size_per_gpu=4,
            gradient_accumulation_steps=2,
            gradient_clipping=0.5,
            scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 20}},
        ),
    )
    torch.manual_seed(RANK)
    loader.num_local_io_workers, loader.pin_memory = 0, False
    loader = ResumableLoader(loader)
    plant_in_step(engine)
    if CONFIG.get("by_parts"):
        guard = protect(name, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    else:
        with without(CONFIG.get("moved")):
            guard = protect(name, model=engine, loader=loader)
    note(**{f"{name} resumed": engine.global_steps})
    for _ in range(loader.epoch, CONFIG.get("epochs", 4)):
        for x, y in loader:
            step, ends = engine.global_steps + 1, engine.is_gradient_accumulation_boundary()
            loss = engine(x, y) * overflow(engine)
            point("last_batch" if ends else "first_batch", step)
            engine.backward(loss)
            engine.step()
            if ends and step == CONFIG.get("halves_batch_at"):
                engine.set_train_batch_size(engine.train_batch_size() // 2)
            if ends or not CONFIG.get("by_parts"):
                guard.commit()
    finish(engine)


deepspeed.init_distributed("gloo")
for _ in each_variant():
    try:
        main()
    except TypeError as error:
        if not CONFIG.get("refused"):
            raise
        note(refusal=str(error))
