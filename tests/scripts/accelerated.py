"""A loop on Accelerate with accumulation, dropout, mixed precision and a scaler that skips steps."""

import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin, set_seed
from planted import CONFIG, RANK, digest, note, point
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from safelaunch.handlers import ResumableLoader, protect

SAMPLES = 26  # 7 batches on each of two ranks, so an epoch does not divide into windows


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


accelerator = Accelerator(
    cpu=True,
    mixed_precision="bf16",
    gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=not CONFIG.get("stream")),
)
accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)  # Accelerate makes one only for a GPU
set_seed(0)
model = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.2), nn.Linear(8, 1))
set_seed(RANK)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
loader = DataLoader(Stream(), 2) if CONFIG.get("stream") else DataLoader(range(SAMPLES), 2, shuffle=True)
if CONFIG.get("bare"):
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    guard = None
else:
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, ResumableLoader(loader))
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)

step = guard.step if guard else 0
for epoch in range(loader.epoch if guard else 0, 3):
    point("epoch_start", step)
    for x in loader:
        with accelerator.accumulate(model):
            point("last_batch" if accelerator.sync_gradients else "in_window", step)
            overflow = float("inf") if step == 3 else 1.0
            accelerator.backward(model(x[:, None] / SAMPLES).square().mean() * overflow)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            note(step=[step, epoch, x.tolist(), accelerator.optimizer_step_was_skipped, accelerator.scaler.get_scale()])
            if guard:
                guard.commit()
    accelerator.wait_for_everyone()
    point("epoch_end", step)
note(final=[digest(part) for part in (model, optimizer, scheduler, accelerator.scaler, torch.get_rng_state())])
accelerator.end_training()
