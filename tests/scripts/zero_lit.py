"""A Lightning fit under `DeepSpeedStrategy`. It does not import safelaunch. An epoch ends inside an engine's window."""

import os

import lightning.pytorch as pl
import torch
from planted import CONFIG, RANK, meeting_point, point
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zero_engine import configuration, deepspeed, each_variant, finish, plant_in_step


class OnCpus(pl.strategies.DeepSpeedStrategy):
    """Lightning's own refuses any device but a CUDA GPU."""

    def setup_environment(self):
        pl.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]


class Model(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Dropout(0.2), nn.Linear(9, 1))
        self.validations = []

    def on_fit_start(self):
        plant_in_step(self.trainer.model)

    def on_train_start(self):
        torch.manual_seed(RANK)

    def training_step(self, batch, index):
        engine = self.trainer.model
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        where = "last_batch" if engine.is_gradient_accumulation_boundary() else "first_batch"
        meeting_point(where, engine.global_steps + 1, **{f"{CONFIG['name']} batch": engine.micro_steps})
        return loss

    def validation_step(self, batch, index):
        point("validation", self.trainer.model.global_steps)
        self.validations.append(nn.functional.mse_loss(self.net(batch[0]), batch[1]).item())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validations"] = list(self.validations)

    def on_load_checkpoint(self, checkpoint):
        self.validations = list(checkpoint["validations"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}]

    def on_train_end(self):
        finish(self.trainer.model, validations=self.validations, step=self.global_step)


deepspeed.init_distributed("gloo")
for _ in each_variant():
    pl.seed_everything(0, verbose=False)
    data = TensorDataset(torch.randn(40, 7), torch.randn(40, 1))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=OnCpus(config=configuration(zero_allow_untested_optimizer=True), process_group_backend="gloo"),
        accumulate_grad_batches=2,
        max_epochs=4,
        default_root_dir=CONFIG["name"],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(CONFIG["name"]), DataLoader(data, 4, shuffle=True), DataLoader(data, 20))
