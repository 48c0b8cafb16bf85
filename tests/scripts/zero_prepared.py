"""DeepSpeed behind Accelerate: in a plain loop, or under an unchanged `Trainer`."""

import accelerate
import torch
from planted import CONFIG, meeting_point, point
from torch import nn
from torch.utils.data import DataLoader
from zero_engine import configuration, deepspeed, each_variant, finish, plant_in_step

deepspeed.init_distributed("gloo")
torch.manual_seed(0)
data = [{"input_ids": row, "labels": row} for row in torch.randint(31, (40, 6))]


def settings():
    return configuration(train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2, gradient_clipping=1.0)


def begin_batch(engine, accelerator):
    number = {f"{CONFIG['name']} batch": 2 * engine.global_steps + accelerator.sync_gradients}
    meeting_point("last_batch" if accelerator.sync_gradients else "first_batch", engine.global_steps + 1, **number)


def plain_loop():
    from accelerate import Accelerator, DeepSpeedPlugin

    from safelaunch.handlers import ResumableLoader, protect

    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings()))
    model = nn.Sequential(nn.Embedding(31, 9), nn.Dropout(0.2), nn.Linear(9, 31))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loader = DataLoader(data, 4, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    loader = ResumableLoader(loader)
    plant_in_step(model)
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch["input_ids"]).transpose(1, 2).float(), batch["labels"])
                begin_batch(model, accelerator)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                guard.commit()
    finish(model)


def with_trainer():
    from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainerCallback, TrainingArguments

    class Planting(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            plant_in_step(engine := trainer.model_wrapped)
            save_shares = engine._save_zero_checkpoint

            def planted(*args, **kwargs):  # the module's file is written by now
                point("save", engine.global_steps)
                return save_shares(*args, **kwargs)

            engine._save_zero_checkpoint = planted

    class Faulty(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            if model.training:
                begin_batch(self.model_wrapped, self.accelerator)
            else:
                point("evaluation", self.state.global_step)
            return loss

    arguments = TrainingArguments(
        CONFIG["name"],
        deepspeed=settings(),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=3,
        learning_rate=0.02,
        optim="adamw_torch",
        logging_steps=2,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=4,
        **CONFIG.get("arguments", {}),
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    shape = GPT2Config(vocab_size=31, n_positions=6, n_embd=6, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(shape)  # which under stage 3 is partitioned as it is built
    trainer = Faulty(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Planting()])
    trainer.train()
    logs = [{k: v for k, v in entry.items() if "loss" in k or k == "grad_norm"} for entry in trainer.state.log_history]
    finish(trainer.model_wrapped, logs=logs)


# Accelerate sets up DeepSpeed only if it is not told to use the CPU, and then knows no backend for one.
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
for _ in each_variant():
    torch.manual_seed(0)
    with_trainer() if CONFIG.get("trainer") else plain_loop()
