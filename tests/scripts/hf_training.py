"""An ordinary `Trainer` script, with all that decides its course. It does not import safelaunch."""

import os
import random
import time

import numpy as np
import torch
import transformers
from planted import CONFIG, digest, note, point
from torch import nn

TIMINGS = ("_runtime", "_per_second", "_time")


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x, self.y = torch.randn(size, 8, generator=generator), torch.randn(size, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"input_ids": self.x[index] + 0.1 * torch.rand(8), "labels": self.y[index], "index": index}


class Net(nn.Module):
    main_input_name = "input_ids"

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 1))

    def floating_point_ops(self, inputs):
        return inputs["input_ids"].numel()

    def forward(self, input_ids, labels, index):
        step = trainer.state.global_step
        if not self.training:
            point("evaluation", step)
        else:
            point("first_batch" if not diary.batches else "last_batch", step + 1)
            if len(labels) > CONFIG.get("fits", len(labels)):
                raise RuntimeError("CUDA out of memory.")
            note(samples=[step + 1, index.tolist()])
            input_ids = input_ids * (1 + 0.01 * random.random() + 0.01 * np.random.rand())
        return {"loss": (self.layers(input_ids)[:, 0] - labels).square().mean()}


class Average:
    total = 0.0


class Diary(transformers.TrainerCallback):
    """Its attributes are state. What it notes in the file is done for good, as a tracker's rows are."""

    def __init__(self):
        self.entries, self.average, self.batches = [], Average(), 0

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.entries.append("begin")
        self.mean = torch.optim.swa_utils.AveragedModel(model)

    def on_epoch_begin(self, args, state, control, model, **kwargs):
        self.entries.append(["epoch", state.global_step])
        model.layers[1].p = 0.3 - 0.002 * state.global_step

    def on_substep_end(self, *args, **kwargs):
        self.batches += 1

    def on_step_end(self, args, state, control, model, **kwargs):
        self.batches = 0
        self.mean.update_parameters(model)
        self.entries.append([state.global_step, state.epoch])
        note(done=["step", state.global_step])
        control.should_epoch_stop = state.global_step == CONFIG.get("stop_epoch")
        if state.global_step >= CONFIG.get("slow_from", 99):
            print("slow", flush=True)
            time.sleep(0.5)

    def on_log(self, args, state, control, logs, **kwargs):
        self.average.total += logs.get("loss", 0)
        note(done=["log", state.global_step, sorted(untimed(logs))])

    def on_save(self, args, state, control, **kwargs):
        note(done=["save", state.global_step])

    def on_epoch_end(self, args, state, control, **kwargs):
        point("epoch_end", state.global_step)
        self.entries.append("epoch end")

    def on_train_end(self, args, state, control, **kwargs):
        point("train_end")
        self.entries.append("end")


class Faulty(transformers.Seq2SeqTrainer if CONFIG.get("seq2seq") else transformers.Trainer):
    def _save_rng_state(self, output_dir):
        point("save", self.state.global_step)
        super()._save_rng_state(output_dir)

    def _load_best_model(self):
        super()._load_best_model()
        point("best")


def untimed(row):
    return {key: value for key, value in row.items() if not key.endswith(TIMINGS)}


if name := CONFIG.get("moved"):  # as if this version called it something else
    for method in vars(transformers.Trainer).values():
        if hasattr(method, "__code__"):
            names = tuple(f"{used}_moved" if used == name else used for used in method.__code__.co_names)
            method.__code__ = method.__code__.replace(co_names=names)
    setattr(transformers.Trainer, f"{name}_moved", getattr(transformers.Trainer, name))
    delattr(transformers.Trainer, name)

transformers.set_seed(0)
settings = {
    "output_dir": "out",
    "use_cpu": True,
    "ddp_backend": "gloo",
    "ddp_find_unused_parameters": True,
    "num_train_epochs": 3,  # of 7 batches on 2 ranks, and so of 4 steps
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.03,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 6,
    "metric_for_best_model": "loss",
    "include_num_input_tokens_seen": True,
    "report_to": [],
    "disable_tqdm": True,
    **CONFIG.get("arguments", {}),
}
kind = transformers.Seq2SeqTrainingArguments if CONFIG.get("seq2seq") else transformers.TrainingArguments
results = []
for _ in range(CONFIG.get("calls", 1)):
    diary = Diary()
    stopping = transformers.EarlyStoppingCallback(CONFIG.get("patience", 99), early_stopping_threshold=10)
    model = {"model_init": lambda: Net()} if CONFIG.get("model_init") else {"model": Net()}
    trainer = Faulty(
        args=kind(**settings), train_dataset=Samples(28), eval_dataset=Samples(6), callbacks=[diary, stopping], **model
    )
    output = trainer.train(resume_from_checkpoint=CONFIG.get("resume"))
    point("script")
    state = trainer.state
    results.append(
        {
            "weights": digest(trainer.model),
            "optimizer": digest(trainer.optimizer),
            "mean": digest(diary.mean) if hasattr(diary, "mean") else None,
            "output": [output.global_step, output.training_loss, untimed(output.metrics)],
            "history": [untimed(row) for row in state.log_history],
            "best": [state.best_metric, state.best_global_step, state.best_model_checkpoint],
            "callbacks": [diary.entries, diary.average.total, stopping.early_stopping_patience_counter],
            "random": [torch.rand(1).item(), random.random(), np.random.rand()],
        }
    )
    settings["learning_rate"] /= 2
torch.distributed.barrier()
note(final={"results": results, "files": sorted(os.listdir("out")), "version": transformers.__version__})
torch.distributed.destroy_process_group()
