"""GPT-2 with random weights and AdamW under DDP: 1.4 GiB of state. On CPUs it is tiny."""

import torch
from rig import CUDA, DEVICE
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT = 256 if CUDA else 8
_TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}


class Training:
    def __init__(self):
        with DEVICE:
            self.model = GPT2LMHeadModel(GPT2Config(use_cache=False, **({} if CUDA else _TINY))).train()
        self.guard = None
        self.set_batch(1)

    def wrap(self):
        self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)
        return self

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def set_batch(self, size):
        self.tokens = torch.randint(256, (size, CONTEXT), device=DEVICE)

    def step(self):
        # With a mask of its own to make, transformers would wait for the device, and so hide what that costs.
        with torch.autocast(DEVICE.type, torch.bfloat16):
            logits = self.model(self.tokens, attention_mask=self._mask()).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens.roll(-1, 1).flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        if self.guard is not None:
            self.guard.commit()

    def _mask(self):
        return torch.ones(1, 1, CONTEXT, CONTEXT, dtype=torch.bool, device=DEVICE).tril()

    def tensors(self):
        moments = [state[name] for state in self.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return [tensor.detach() for tensor in (*self.model.parameters(), *moments)]

    def checksum(self):
        """Of every bit of the state, as a tensor on the device. Nothing waits for it."""
        return torch.stack([tensor.view(torch.int32).sum() for tensor in self.tensors()]).sum()
