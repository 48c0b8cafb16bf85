"""Lightning scripts, which name nothing of safelaunch."""

from .data import write_loader, write_validation_loader
from .script import lines, members, pick_optimizer, scheduler_call, under, write_net

_TALLY = """
    class Tally(L.Callback):
        def __init__(self):
            self.state = {"batches": 0, "epochs": []}

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            self.state["batches"] += 1

        def on_train_epoch_end(self, trainer, module):
            self.state["epochs"].append(self.state["batches"])

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state
"""
_CHECKPOINT_HOOKS = """
    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]
"""
_DATA_STATE = """
    def on_before_batch_transfer(self, batch, index):
        self.served += self.trainer.training
        return batch

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]
"""
_BY_HAND = """
    self.manual_backward(loss)
    for optimizer in self.optimizers():
        optimizer.step()
        optimizer.zero_grad()
"""


def write(draft):
    draft.idioms.append("lightning")
    draft.need("import lightning as L")
    write_net(draft)
    data = write_loader(draft, lightning=True)
    if validates := draft.chance(0.6):
        write_validation_loader(draft)
    home = draft.pick({"loaders-passed-to-fit": 3, "loader-hooks": 3, "datamodule": 4})
    reloads = home != "loaders-passed-to-fit" and draft.maybe("reload-dataloaders", 0.4)
    seed = "self.phase + 3 * self.trainer.current_epoch" if reloads else "self.phase"
    hooks = [
        under("def train_dataloader(self):", f"return make_loader({seed})"),
        validates and under("def val_dataloader(self):", "return make_validation_loader()"),
    ]
    _write_module(draft, data, validates, hooks if home == "loader-hooks" else [])
    arguments = "module"
    if home == "datamodule":
        start = under("def __init__(self, phase):", "super().__init__()", "self.phase, self.served = phase, 0")
        state = draft.maybe("datamodule-state", 0.5) and _DATA_STATE
        draft.define(members("class Points(L.LightningDataModule):", start, *hooks, state))
        arguments += ", datamodule=Points(phase)"
    elif home == "loaders-passed-to-fit":
        arguments += ", make_loader(phase)" + ", make_validation_loader()" * validates
    noted = {"weights": "module", "optimizers": "trainer.optimizers", "steps": "trainer.global_step"}
    noted["schedulers"] = "[config.scheduler for config in trainer.lr_scheduler_configs]"
    callbacks = _callbacks(draft, validates, noted)
    if draft.has("on-save-checkpoint"):
        noted["scale"] = "module.scale"
    if draft.has("datamodule-state"):
        noted["datamodule"] = "trainer.datamodule"
    options = (f"{option}," for option in _options(draft, data, validates))
    draft.define(
        under(
            "def train(phase, net):",
            "module = Regressor(net, phase)",
            *(f"{name} = {call}" for name, call in callbacks.items()),
            under("trainer = L.Trainer(", *options, f"callbacks=[{', '.join(callbacks)}],"),
            ")",
            f"trainer.fit({arguments})",
            *(f'saw(f"phase {{phase}}, final {name}", {value})' for name, value in noted.items()),
            "return trainer.global_step",
        )
    )
    # Only a fit makes the process group, and a restart may skip every fit.
    draft.write_main("", "Net()", under("if torch.distributed.is_initialized():", "torch.distributed.barrier()"))


def _write_module(draft, data, validates, loader_hooks):
    style = draft.pick({"": 7, "manual-optimization": 1.5, "unfreezing": 2 * (draft.ranks == 1), "added-group": 1})
    scales = draft.maybe("on-save-checkpoint", 0.3)
    outputs = draft.maybe("step-outputs", 0.2)
    reach = 'reach(self.phase, self.global_step, "{}")'.format
    start = under(
        "def __init__(self, net, phase):",
        "super().__init__()",
        "self.net, self.phase = net, phase",
        scales and "self.scale = 1.0",
        outputs and "self.losses = []",
        style == "manual-optimization" and "self.automatic_optimization = False",
        style == "unfreezing" and "net.body.requires_grad_(False)",
    )
    training_step = under(
        "def training_step(self, batch, index):",
        data.unpack,
        scales and lines("self.scale *= 0.98", "x = x * self.scale"),
        draft.maybe("global-generators", 0.2) and "x = x * float(np.random.uniform(0.9, 1.1)) + 0.1 * random.random()",
        'reach(self.phase, self.global_step, f"before forward {index % 2}")',
        'saw(f"phase {self.phase}, epoch {self.current_epoch}, batch {index}", [self.global_step, x])',
        "loss = nn.functional.mse_loss(self.net(x), y)",
        outputs and "self.losses.append(loss.detach())",
        'reach(self.phase, self.global_step, f"before backward {index % 2}")',
        _BY_HAND if style == "manual-optimization" else "return loss",
    )
    validation_step = validates and under(
        "def validation_step(self, batch, index):",
        "x, y = batch",
        'self.log("score", nn.functional.mse_loss(self.net(x), y), sync_dist=True)',
        under("if index == 1 and not self.trainer.sanity_checking:", reach("in validation")),
    )
    add = 'self.trainer.optimizers[0].add_param_group({"params": self.net.body.parameters(), "lr": 0.002})'
    epoch_start = under(
        "def on_train_epoch_start(self):",
        data.set_epoch and "self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)",
        style == "unfreezing" and under("if self.current_epoch == 1:", "self.net.body.requires_grad_(True)"),
        style == "added-group"
        and under(
            "if self.current_epoch == 1 and len(self.trainer.optimizers[0].param_groups) == 1:", add, "self.zero_grad()"
        ),
        reach("epoch start"),
    )
    epoch_end = under(
        "def on_train_epoch_end(self):",
        outputs and 'saw(f"phase {self.phase}, epoch {self.current_epoch}, losses", self.losses)',
        outputs and "self.losses.clear()",
        reach("epoch end"),
    )
    draft.define(
        members(
            "class Regressor(L.LightningModule):",
            start,
            under("def configure_optimizers(self):", _optimizers(draft, style, validates)),
            *loader_hooks,
            epoch_start,
            under("def on_train_batch_start(self, batch, index):", reach("after commit")),
            training_step,
            validation_step,
            epoch_end,
            scales and _CHECKPOINT_HOOKS,
        )
    )


def _optimizers(draft, style, validates):
    call = pick_optimizer(draft)
    if style == "manual-optimization":
        return f"return [{call.format('self.net.body.parameters()')}, {call.format('self.net.head.parameters()')}]"
    if style == "added-group":
        return f"return {call.format('self.net.head.parameters()')}"
    kind = draft.pick({"": 3, "step-scheduler": 3, "epoch-scheduler": 3, "plateau-scheduler": 3 * validates})
    if not kind:
        return f"return {call.format('self.parameters()')}"
    interval = kind.removesuffix("-scheduler")
    when = '"monitor": "score"' if interval == "plateau" else f'"interval": "{interval}"'
    return lines(
        f"optimizer = {call.format('self.parameters()')}",
        f"scheduler = {scheduler_call(draft, interval)}",
        f'return {{"optimizer": optimizer, "lr_scheduler": {{"scheduler": scheduler, {when}}}}}',
    )


def _callbacks(draft, validates, noted):
    """Maps variables to the calls that make their callbacks, and adds to `noted` what to compare of them."""
    callbacks = {}
    if draft.maybe("callback-state", 0.3):
        draft.define(_TALLY)
        callbacks["tally"], noted["tally"] = "Tally()", "tally"
    if draft.maybe("ema", 0.12):
        draft.need("from torch.optim import swa_utils")
        callbacks["ema"] = "L.pytorch.callbacks.WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.9))"
    if validates and draft.maybe("early-stopping", 0.2):
        callbacks["stopping"] = 'L.pytorch.callbacks.EarlyStopping("score", min_delta=0.05, patience=2)'
        noted["patience"] = "[stopping.wait_count, stopping.best_score]"
    if validates and draft.maybe("model-checkpoint", 0.25):
        callbacks["best"] = 'L.pytorch.callbacks.ModelCheckpoint(f"best-{phase}", monitor="score")'
        noted["best score"] = "best.best_model_score"
    return callbacks


def _options(draft, data, validates):
    options = [
        'accelerator="cpu"',
        draft.ranks > 1 and 'devices=2, strategy="ddp"',
        draft.ranks > 1 and data.sharded and "use_distributed_sampler=False",
        f"max_steps={draft.random.randint(10, 14)}" if draft.maybe("max-steps", 0.2) else "max_epochs=3",
        draft.has("reload-dataloaders") and f"reload_dataloaders_every_n_epochs={draft.random.choice((1, 2))}",
        draft.maybe("limit-train-batches", 0.2) and "limit_train_batches=3",
        validates and draft.maybe("val-check-interval", 0.35) and f"val_check_interval={draft.random.choice((2, 3))}",
        validates and not draft.maybe("sanity-check", 0.5) and "num_sanity_val_steps=0",
        not draft.has("manual-optimization") and draft.maybe("accumulation", 0.25) and "accumulate_grad_batches=2",
        not draft.has("model-checkpoint") and "enable_checkpointing=False",
        not draft.maybe("progress-bar", 0.2) and "enable_progress_bar=False",
        "logger=False, enable_model_summary=False",
    ]
    return [option for option in options if option]
