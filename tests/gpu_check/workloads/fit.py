"""An ordinary Lightning script whose save-on-error hook waits in a barrier. It does not import safelaunch."""

import lightning.pytorch as pl
import torch
from rig import BACKEND, DEVICE, DEVICES, OURS, RANK, mark, network, point, samples, state_of
from torch.utils.data import DataLoader

begun = []  # not on the module, whose attributes a resume may restore


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def mark_state(self, event):
        mark(event, step=self.global_step, state=state_of(self, self.trainer.optimizers[0]))

    def on_train_batch_start(self, batch, index):
        if not OURS:
            self.mark_state("state")
        elif self.global_step and not begun:
            self.mark_state("restored")
        begun.append(True)

    def training_step(self, batch, index):
        loss = (self.net(batch[0]).float() - batch[1]).square().mean()
        self.log("loss", loss)
        point(self.global_step + 1)
        return loss

    def on_train_end(self):
        self.mark_state("final")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


torch.manual_seed(0)
model = Model()
torch.manual_seed(RANK + 1)
pl.Trainer(
    accelerator=DEVICE.type,
    devices=2,  # under an elastic launcher Lightning takes this although it sees one GPU
    strategy=pl.strategies.DDPStrategy(parallel_devices=DEVICES, process_group_backend=BACKEND),
    precision="bf16-mixed",
    max_epochs=2,
    callbacks=[pl.callbacks.OnExceptionCheckpoint(".")],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, DataLoader(samples(80), 8, shuffle=True))
mark("done")
