"""As spiky.py, under Lightning. Its sampler leaves batches out, since a module cannot without counting a step."""

import lightning.pytorch as pl
import torch
from planted import CONFIG, RANK, digest, due, note
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safelaunch.handlers import Rewind


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))

    def training_step(self, batch, _):
        x, y, number = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        bad = RANK == 1 and number[0].item() in CONFIG.get("bad", ())
        if bad and "rewind" in CONFIG:
            raise Rewind(**CONFIG["rewind"])
        return loss * float("nan") if bad or due("loss", self.global_step + 1) else loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


torch.manual_seed(RANK)
data = TensorDataset(torch.randn(48, 8), torch.randn(48, 1), torch.arange(48) // 4 + 1)
kept = [index for index in range(48) if index // 4 + 1 not in CONFIG.get("leave_out", ())]
module = Module()
trainer = pl.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=CONFIG.get("accumulate", 1),
    use_distributed_sampler=False,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(module, DataLoader(data, 4, sampler=kept))
note(final=digest([module, trainer.global_step]))
