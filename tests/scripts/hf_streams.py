"""An ordinary `Trainer` script with a tiny GPT-2, on streams or under FSDP. It does not import safelaunch.

It makes one training for each entry of `cases`, and a fault's step is 100 times the case's number plus its own.
"""

import os
import random

import datasets
import torch
import transformers
from hf_cpu_fsdp import allow_fsdp_on_cpus
from planted import CONFIG, digest, note, point

SAMPLES = 26  # 7 batches on each of two ranks, so an epoch ends inside a window


def sample(index, length=4):
    tokens = [index, *((index * n + 1) % SAMPLES for n in range(1, length))]
    return {"input_ids": tokens, "labels": tokens}


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(sample, random.Random(self.epoch).sample(range(SAMPLES), SAMPLES))


def shuffled(shards):
    rows = datasets.Dataset.from_list([sample(index) for index in range(SAMPLES - 2)])
    return rows.to_iterable_dataset(shards).shuffle(seed=3, buffer_size=5)


DATA = {
    "list": lambda: [sample(index) for index in range(SAMPLES)],
    "lengths": lambda: [sample(index, 2 + index % 5) for index in range(SAMPLES)],
    "stream": Stream,
    "datasets": lambda: shuffled(4),
    "one file": lambda: shuffled(1),
}


def collate(rows):
    width = max(len(row["labels"]) for row in rows)
    return {key: torch.tensor([row[key] + [0] * (width - len(row[key])) for row in rows]) for key in rows[0]}


class Faulty(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        step, samples = self.state.global_step + 1, inputs["input_ids"][:, 0].tolist()
        if not model.training:
            point("evaluation", 100 * number + step - 1)
        else:
            point("last_batch" if self.accelerator.sync_gradients else "first_batch", 100 * number + step)
            if samples == CONFIG.get("spike"):
                from safelaunch.handlers import Rewind

                raise Rewind(steps=0, skip_batches=2)
            note(samples=[number, step, samples])
        return super().compute_loss(model, inputs, *args, **kwargs)


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        note(done=[number, state.global_step])

    def on_epoch_end(self, args, state, control, **kwargs):
        point("epoch_end", 100 * number + state.global_step)


results = []
for number, case in enumerate(CONFIG["cases"]):
    data, lora = DATA[case.pop("data", "list")](), case.pop("lora", False)
    if case.get("fsdp"):
        allow_fsdp_on_cpus()
    if case.pop("group_by_length", False):
        is_new = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
        case |= {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}
    settings = {
        "output_dir": f"out-{number}",
        "use_cpu": True,
        "ddp_backend": "gloo",
        "max_steps": 9,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.03 / (number + 1),
        "logging_steps": 2,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        **case,
    }
    transformers.set_seed(0)
    shape = {"vocab_size": SAMPLES, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    arguments = transformers.TrainingArguments(**settings)
    trainer = Faulty(model, arguments, collate, data, DATA["list"]()[:4], callbacks=[Steps()])
    trainer.train()
    timings = ("_runtime", "_per_second")
    history = [{k: v for k, v in row.items() if not k.endswith(timings)} for row in trainer.state.log_history]
    for module in trainer.model.modules():  # an evaluation leaves some of FSDP2's parameters whole
        getattr(module, "reshard", lambda: None)()
    weights = digest([getattr(p, "to_local", p.detach)() for p in trainer.model.parameters()])
    files = sorted(os.listdir(settings["output_dir"]))
    results.append({"weights": weights, "history": history, "random": torch.rand(1).item(), "files": files})
torch.distributed.barrier()
note(final=results)
torch.distributed.destroy_process_group()
