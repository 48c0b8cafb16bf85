"""Trains a small transformer language model on Python's own sources, and survives a failure.

    safelaunch --nproc_per_node=2 examples/train.py --fault exception:1:25

The lines marked `safelaunch` are all that it adds to an ordinary DDP script. It also runs under torchrun or python.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import math
import os
import signal
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from safelaunch.handlers import ResumableLoader, protect  # safelaunch

CONTEXT = 64
FAULTS = ("exception", "kill", "segfault", "exit")


class SourceText(Dataset):
    """Windows of bytes from the standard library, each with the byte that follows every position."""

    def __init__(self, size: int = 1 << 18) -> None:
        text = bytearray()
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
            text += path.read_bytes()
            if len(text) > size:
                break
        self.text = torch.frombuffer(text[: size + 1], dtype=torch.uint8).long()

    def __len__(self) -> int:
        return (len(self.text) - 1) // CONTEXT

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self.text[index * CONTEXT : (index + 1) * CONTEXT + 1]
        return window[:-1], window[1:]


class LanguageModel(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def fault(text: str) -> tuple[str, int, int]:
    kind, *numbers = text.split(":")
    if kind not in FAULTS or len(numbers) != 2 or not all(number.isdecimal() for number in numbers):
        raise argparse.ArgumentTypeError(f"write KIND:RANK:STEP, where KIND is one of {', '.join(FAULTS)}")
    return kind, int(numbers[0]), int(numbers[1])


def fail(kind: str) -> None:
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "segfault":
        ctypes.string_at(0)
    elif kind == "exit":
        raise SystemExit(3)
    raise ValueError("a fault that --fault planted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU for each worker")
    parser.add_argument("--fault", type=fault, metavar="KIND:RANK:STEP", help=f"fail once: {', '.join(FAULTS)}")
    arguments = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    enough_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(arguments.device or ("cuda" if enough_gpus else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(rank)
    data = SourceText()
    model = LanguageModel().to(device)
    if world_size > 1:
        # This keeps DDP from regrouping gradients after its first step, which changes the last bits of their sums.
        model = DistributedDataParallel(model, find_unused_parameters=world_size > 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / arguments.steps))
    )
    sampler = DistributedSampler(data, world_size, rank)
    loader = ResumableLoader(DataLoader(data, arguments.batch_size, sampler=sampler))  # safelaunch
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)  # safelaunch

    first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    while guard.step < arguments.steps:
        for inputs, targets in loader:
            loss = nn.functional.cross_entropy(model(inputs.to(device)).flatten(0, 1), targets.to(device).flatten())
            if first_try and arguments.fault and arguments.fault[1:] == (rank, guard.step + 1):
                fail(arguments.fault[0])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            guard.commit()  # safelaunch
            if rank == 0 and guard.step % 10 == 0:
                print(f"step {guard.step:4d}  epoch {loader.epoch}  loss {loss.item():.3f}")
            if guard.step == arguments.steps:
                break

    if rank == 0:
        weights = torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])
        print(f"done: {guard.step} steps, weights {hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]}")
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
