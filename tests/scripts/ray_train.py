"""A local Ray Train run, in which rank 1 raises in the second epoch."""

import os
import sys

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

OUT = os.getcwd()


def train():
    import lightning.pytorch as pl
    import torch
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer

    from safelaunch.handlers import SafeLaunchCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            if (self.global_rank, self.global_step) == (1, 6):
                raise ValueError("the real error")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = pl.Trainer(
        max_epochs=3,
        accelerator="cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback(), SafeLaunchCallback(), pl.callbacks.OnExceptionCheckpoint(OUT)],
        enable_progress_bar=False,
    )
    prepare_trainer(trainer).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))


ray.init(address="local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1])
try:
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=OUT)).fit()
except Exception as error:
    print("fit raised:", error)
finally:
    ray.shutdown()
