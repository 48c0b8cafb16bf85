"""An ordinary Hugging Face Trainer script: a tiny GPT-2, trained on the bytes of Python's own sources.

    safelaunch --nproc_per_node=2 examples/trainer_train.py --fail-at 25

Under torchrun, that failure ends the job, and the steps since the last `checkpoint-N` are lost.
"""

from __future__ import annotations

import argparse
import os
import sysconfig
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

LENGTH = 64


class FailAt(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if first_try and state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            raise ValueError("a fault that --fail-at planted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output-dir", default="trainer-output")
    parser.add_argument("--fail-at", type=int, metavar="STEP", help="the last rank raises in this step, once")
    arguments = parser.parse_args()

    set_seed(0)
    source = bytearray(Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes())
    windows = torch.frombuffer(source, dtype=torch.uint8).long().unfold(0, LENGTH, LENGTH)
    samples = [{"input_ids": window, "labels": window} for window in windows]
    shape = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    on_cpu = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    settings = TrainingArguments(
        arguments.output_dir,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
        ddp_find_unused_parameters=False,
        max_steps=arguments.steps,
        learning_rate=3e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=20,
        save_steps=20,
        report_to=[],
    )
    callbacks = [FailAt(arguments.fail_at)]
    trainer = Trainer(model, settings, train_dataset=samples[64:], eval_dataset=samples[:64], callbacks=callbacks)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
