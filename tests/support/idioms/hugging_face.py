"""Scripts for transformers' Trainer, which name nothing of safelaunch, and plain loops on Accelerate.

A Trainer's model may have LoRA adapters, or be trained by DeepSpeed.
"""

from .script import lines, members, pick_optimizer, scheduler_call, under, write_net

_TALLY = """
    class Tally(TrainerCallback):
        def __init__(self):
            self.steps, self.logs, self.epochs = 0, 0, []

        def on_step_end(self, args, state, control, **_):
            self.steps += 1

        def on_log(self, args, state, control, **_):
            self.logs += 1

        def on_epoch_end(self, args, state, control, **_):
            self.epochs.append(self.steps)
"""
_POINTS = """
    class Points(TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            reach(model.phase, state.global_step, "epoch start")

        def on_step_begin(self, args, state, control, model, **_):
            reach(model.phase, state.global_step, "after commit")

        def on_prediction_step(self, args, state, control, model, **_):
            reach(model.phase, state.global_step, "in validation")

        def on_save(self, args, state, control, model, **_):
            reach(model.phase, state.global_step, "in save")

        def on_epoch_end(self, args, state, control, model, **_):
            reach(model.phase, state.global_step, "epoch end")
"""


def write(draft):
    write_net(draft)
    (_write_trainer if draft.chance(0.65) else _write_accelerate)(draft)


def _write_data(draft, streams):
    """Defines `make_data(seed)`."""
    kind = draft.pick({"list": 3, "random-dataset": 3, "hf-dataset": 2, "hf-stream": 1.5 * streams})
    size = draft.random.choice((10, 12, 13)) * draft.ranks
    if kind == "random-dataset":
        draft.define("""
            class Noisy(torch.utils.data.Dataset):
                def __init__(self, rows):
                    self.rows = rows

                def __len__(self):
                    return len(self.rows)

                def __getitem__(self, index):
                    return {**self.rows[index], "x": self.rows[index]["x"] + 0.1 * torch.rand(4)}
        """)
    elif kind != "list":
        draft.need("import datasets")
    table = "datasets.Dataset.from_list([plain(row) for row in rows])"
    made = {
        "list": "rows",
        "random-dataset": "Noisy(rows)",
        "hf-dataset": f'{table}.with_format("torch")',
        "hf-stream": f'{table}.to_iterable_dataset(2).shuffle(seed, buffer_size=4).with_format("torch")',
    }
    draft.define(f"""
        def make_data(seed):
            points = torch.randn({size}, 4, generator=torch.Generator().manual_seed(seed))
            rows = [{{"x": x, "labels": x.sum(0, keepdim=True)}} for x in points]
            return {made[kind]}
    """)


def _write_trainer(draft):
    draft.idioms.append("trainer")
    draft.need("from transformers import Trainer, TrainerCallback, TrainingArguments")
    _write_data(draft, streams=True)
    validates, engine = draft.chance(0.6), draft.pick({"": 6, "lora": 3, "zero-1": 1, "zero-2": 1})
    place = 'self.phase, self.trainer[0].state.global_step, "{}"'.format
    forward = under(
        "def forward(self, x, labels):",
        under("if not self.training:", 'return {"loss": nn.functional.mse_loss(self.net(x), labels)}'),
        draft.maybe("global-generators", 0.2) and "x = x * float(np.random.uniform(0.9, 1.1)) + 0.1 * random.random()",
        f"reach({place('before forward')})",
        'saw(f"phase {self.phase}, step {self.trainer[0].state.global_step}, last batch", x)',
        "loss = nn.functional.mse_loss(self.net(x), labels)",
        f"reach({place('before backward')})",
        'return {"loss": loss}',
    )
    start = under("def __init__(self, net, phase):", "super().__init__()", "self.net, self.phase = net, phase")
    draft.define(members("class Regressor(nn.Module):", start, forward))
    draft.define(_POINTS)
    options = [*_arguments(draft, validates), _deepspeed(draft, engine) or "use_cpu=True"]
    if lora := engine == "lora":
        draft.need("from peft import LoraConfig, get_peft_model")
    adapters = 'LoraConfig(r=2, lora_dropout=0.1, target_modules=["body.0", "head"])'
    noted = {
        "weights": "model",
        "optimizer": "trainer.optimizer.optimizer.optimizer" if "zero" in engine else "trainer.optimizer",
        "scheduler": "trainer.lr_scheduler.get_last_lr()",
        "mean loss": "result.training_loss",
        "logs": '[[row.get(key) for key in ("step", "loss", "eval_loss")] for row in trainer.state.log_history]',
        "best": "trainer.state.best_metric",
    }
    callbacks = {"points": "Points()"}
    if draft.maybe("callback-state", 0.3):
        draft.define(_TALLY)
        callbacks["tally"], noted["tally"] = "Tally()", "vars(tally)"
    if draft.has("best-model") and draft.maybe("early-stopping", 0.5):
        draft.need("from transformers import EarlyStoppingCallback")
        callbacks["stopping"] = "EarlyStoppingCallback(2, 0.05)"
    if own := draft.maybe("own-optimizer", 0.3):
        own = lines(
            f"optimizer = {pick_optimizer(draft).format('model.parameters()')}",
            f"scheduler = {scheduler_call(draft, 'step')}",
        )
    given = ["train_dataset=make_data(phase)", f"callbacks=[{', '.join(callbacks)}]"]
    given += ["eval_dataset=make_data(99)"] * validates + ["optimizers=(optimizer, scheduler)"] * bool(own)
    draft.define(
        under(
            "def train(phase, net):",
            "model = regressor = Regressor(net, phase)",
            lora and f"model = get_peft_model(regressor, {adapters})",
            own,
            *(f"{name} = {call}" for name, call in callbacks.items()),
            under("arguments = TrainingArguments(", *(f"{option}," for option in options if option)),
            ")",
            under("trainer = Trainer(", *(f"{argument}," for argument in ("model", "arguments", *given))),
            ")",
            "regressor.trainer = [trainer]",
            "result = trainer.train()",
            *(f'saw(f"phase {{phase}}, final {name}", {value})' for name, value in noted.items()),
            lora and "model.merge_and_unload()",
            "return trainer.state.global_step",
        )
    )
    draft.write_main("", "Net()", under("if torch.distributed.is_initialized():", "torch.distributed.barrier()"))


def _deepspeed(draft, engine):
    """The Trainer's argument for it, if `engine` is a stage of ZeRO."""
    if not engine.startswith("zero"):
        return None
    draft.need("import accelerate", "import deepspeed")
    draft.define("""
        # Compiling this op, which only inference uses, takes a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Accelerate sets up DeepSpeed only if it is not told to use the CPU, and then knows no backend for one.
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    """)
    draft.prepare('deepspeed.init_distributed("gloo")')
    settings = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    settings["zero_allow_untested_optimizer"] = True
    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return f'optim="adamw_torch", dataloader_pin_memory=False, deepspeed={settings | {"zero_optimization": zero}}'


def _arguments(draft, validates):
    yield 'f"out-{phase}", report_to=[], learning_rate=0.01, per_device_train_batch_size=2'
    yield draft.ranks > 1 and 'ddp_backend="gloo"'
    by_steps = draft.has("hf-stream") or draft.maybe("max-steps", 0.3)
    yield f"max_steps={draft.random.randint(10, 14)}" if by_steps else "num_train_epochs=3"
    yield draft.maybe("accumulation", 0.35) and "gradient_accumulation_steps=2"
    yield (draft.has("batch-norm") or draft.maybe("drop-last", 0.2)) and "dataloader_drop_last=True"
    yield not draft.has("random-dataset") and draft.maybe("loader-workers", 0.15) and "dataloader_num_workers=1"
    yield draft.maybe("cosine-with-warm-up", 0.4) and 'lr_scheduler_type="cosine", warmup_steps=3'
    yield (
        'logging_strategy="epoch"'
        if draft.maybe("logs-by-epoch", 0.25)
        else f"logging_steps={draft.random.randint(1, 4)}"
    )
    when = "epoch" if draft.maybe("chores-by-epoch", 0.4) else "steps"
    yield validates and f'eval_strategy="{when}", eval_steps=3'
    yield validates and draft.maybe("eval-on-start", 0.2) and "eval_on_start=True"
    saves = draft.maybe("own-checkpoints", 0.6)
    yield f'save_strategy="{when}", save_steps=3, save_total_limit=2' if saves else 'save_strategy="no"'
    yield validates and saves and draft.maybe("best-model", 0.5) and "load_best_model_at_end=True"
    yield not draft.maybe("progress-bar", 0.2) and "disable_tqdm=True"


def _write_accelerate(draft):
    draft.idioms.append("accelerate")
    draft.need("from accelerate import Accelerator", "from safelaunch.handlers import ResumableLoader, protect")
    _write_data(draft, streams=False)
    settings = ["cpu=True"]
    settings += ["gradient_accumulation_steps=2"] * draft.maybe("accumulation", 0.45)
    settings += ['mixed_precision="bf16"'] * draft.maybe("mixed-precision", 0.2)
    if feature := draft.pick({"": 5, "use_seedable_sampler": 2, "split_batches": 1, "dispatch_batches": 1}):
        draft.need("from accelerate import DataLoaderConfiguration")
        settings.append(f"dataloader_config=DataLoaderConfiguration({feature}=True)")
    batch = 4 if feature == "split_batches" else 2
    drop_last = draft.has("batch-norm") or draft.maybe("drop-last", 0.2)
    early = draft.maybe("wrapped-before-prepare", 0.25)
    loader = f"torch.utils.data.DataLoader(make_data(phase), {batch}, {draft.maybe('shuffle', 0.8)}, {drop_last=})"
    reach = 'reach(phase, guard.step, "{}")'.format
    window = under(
        "with accelerator.accumulate(model):",
        'loss = nn.functional.mse_loss(model(batch["x"]), batch["labels"])',
        reach("before backward"),
        "accelerator.backward(loss)",
        draft.maybe("clipping", 0.3)
        and under("if accelerator.sync_gradients:", "accelerator.clip_grad_norm_(model.parameters(), 1.0)"),
        "optimizer.step()\nscheduler.step()\noptimizer.zero_grad()",
    )
    step = under(
        "for batch in loader:",
        reach("before forward"),
        'saw(f"phase {phase}, epoch {epoch}, batch {loader.index}", batch["x"])',
        window,
        under("if accelerator.sync_gradients:", "guard.commit()", reach("after commit")),
    )
    draft.define(
        under(
            "def train(phase, model):",
            f"accelerator = Accelerator({', '.join(settings)})",
            f"optimizer = {pick_optimizer(draft).format('model.parameters()')}",
            f"scheduler = {scheduler_call(draft, 'step')}",
            f"loader = ResumableLoader({loader})" if early else f"loader = {loader}",
            "model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)",
            not early and "loader = ResumableLoader(loader)",
            "guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)",
            under("for epoch in range(loader.epoch, 3):", step, reach("epoch end")),
            *(f'saw(f"phase {{phase}}, final {name}", {name})' for name in ("model", "optimizer")),
            'saw(f"phase {phase}, final rate", scheduler.get_last_lr())',
            "return guard.step",
        )
    )
    draft.write_main("", "Net()", under("if torch.distributed.is_initialized():", "torch.distributed.barrier()"))
