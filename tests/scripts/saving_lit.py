"""A Lightning fit whose rank 0 asks for checkpoints from its hooks."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from planted import CONFIG, digest, note, point

from safelaunch.handlers import SafeLaunchCallback

saver = SafeLaunchCallback()


class Model(BoringModel):
    def on_fit_start(self):
        saver.save()

    def on_train_batch_end(self, *_):
        note(weights=[self.global_step, digest(self)])
        if self.global_step == 2 and self.trainer.is_global_zero:
            saver.save(keep=True)

    def on_validation_end(self):
        if self.global_step == 4 and self.trainer.is_global_zero:
            saver.save(keep=True)

    def on_train_batch_start(self, *_):
        point("batch", self.global_step + 1)


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
limits = {"max_epochs": 3, "limit_train_batches": 4, "limit_val_batches": 1}
trainer = pl.Trainer(accelerator="cpu", devices=CONFIG.get("devices", 2), callbacks=[saver], **quiet, **limits)
trainer.fit(model := Model())
saver.save()
note(final=digest(model))
