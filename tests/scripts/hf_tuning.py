"""Fine-tunes a language model with Trainer, PEFT or TRL. It does not import safelaunch.

It makes one training for each entry of `cases`, and a fault's step is 100 times the case's number plus its own.
"""

import contextlib
import os
import shutil
from pathlib import Path

import planted
import torch
import transformers
from datasets import Dataset
from hf_cpu_fsdp import allow_fsdp_on_cpus
from planted import CONFIG, RANK, digest, note
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

WORDS = ["pad", "end", *"abcdefghijklmn"]
SIZES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32},  # its head is tied
    "mixtral": {  # its experts have other keys in memory than in the files of the Hub
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 2,
    },
}


def point(where, step):
    planted.point(where, 100 * number + step)


def text(seed, length=6):
    return " ".join(WORDS[2 + (seed * (place + 3) + place) % 14] for place in range(length + seed % 3))


def build_tokenizer():
    if "pretrained" in case:
        return AutoTokenizer.from_pretrained(case["pretrained"], pad_token="<|endoftext|>")
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end", model_input_names=names
    )


def build_model():
    transformers.set_seed(0)
    if "pretrained" in case:
        return AutoModelForCausalLM.from_pretrained(case["pretrained"])
    family = case.get("family", "gpt2")
    config = AutoConfig.for_model(
        family, vocab_size=16, pad_token_id=0, bos_token_id=1, eos_token_id=1, **SIZES[family]
    )
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.max_new_tokens = 7
    return model


def with_adapter(model):
    if "adapter" not in case:
        return model
    import peft

    if case["adapter"] == "prompt":
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    settings = {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": True, "modules_to_save": ["ln_f"]}
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=case.get("alpha", 8), **settings)
    )


def look(pattern="checkpoint-*"):
    """The files of each checkpoint-N, as another process would find them at this moment."""
    return {folder.name: sorted(os.listdir(folder)) for folder in Path(f"out-{number}").glob(pattern)}


class Planting(TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        point("window", state.global_step + 1)

    def on_prediction_step(self, args, state, control, **kwargs):
        point("evaluation", state.global_step)

    def on_log(self, args, state, control, **kwargs):
        point("logged", state.global_step)

    def on_save(self, args, state, control, **kwargs):
        name = f"checkpoint-{state.global_step}"  # rank 0 may be removing an older one just now
        note(saved=[state.global_step, state.best_model_checkpoint, look(name).get(name)])


def plant_in_saves():
    save, unlink, rmtree = torch.save, os.unlink, shutil.rmtree

    def planted_save(value, path, *args, **kwargs):
        if "checkpoint-" in str(path):
            point(Path(path).stem.rstrip("_0123456789"), trainer.state.global_step)
        return save(value, path, *args, **kwargs)

    def planted_unlink(*args, **kwargs):
        unlink(*args, **kwargs)
        point("rotation", trainer.state.global_step)

    def planted_rmtree(path, *args, **kwargs):
        os.unlink = planted_unlink if "checkpoint-" in str(path) else unlink
        rmtree(path, *args, **kwargs)
        os.unlink = unlink

    torch.save, shutil.rmtree = planted_save, planted_rmtree


def build_trainer():
    settings = {
        "output_dir": f"out-{number}",
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo" if "RANK" in os.environ else None,
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 3,
        "save_steps": 4,
        "report_to": [],
        "disable_tqdm": True,
        **case.get("arguments", {}),
    }
    kind = case.get("kind", "plain")
    if "fsdp" in case:
        allow_fsdp_on_cpus()
        settings |= {"fsdp": "full_shard auto_wrap", "fsdp_config": case["fsdp"]}
    tokenizer, model = build_tokenizer(), with_adapter(build_model())
    common = {"model": model, "processing_class": tokenizer, "callbacks": [Planting()]}

    def data(row):
        sizes = {"train_dataset": 40, "eval_dataset": 4}
        return {name: dataset([row(n) for n in range(size)]) for name, size in sizes.items()}

    def dataset(rows):
        if settings.get("precompute_ref_log_probs"):  # TRL has the ranks share a file beside the data
            return Dataset.from_generator(lambda: iter(rows), cache_dir="data")
        return Dataset.from_list(rows)

    if kind == "plain":
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        rows = data(lambda n: dict(tokenizer(text(n))))
        return Trainer(args=TrainingArguments(**settings), data_collator=collator, **rows, **common)
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    if kind == "sft":
        return SFTTrainer(args=SFTConfig(**settings), **data(lambda n: {"text": text(n)}), **common)
    if kind == "dpo":
        rows = data(
            lambda n: {"prompt": text(n, 2), "chosen": f" {text(n + 1, 3)} ", "rejected": f" {text(n + 5, 3)} "}
        )
        reference = None if "adapter" in case else build_model()
        return DPOTrainer(args=DPOConfig(**settings), ref_model=reference, **rows, **common)

    import trl

    def length(completions, **kwargs):
        return [float(len(completion)) for completion in completions]

    arguments = trl.GRPOConfig(num_generations=2, max_completion_length=4, **settings)
    return trl.GRPOTrainer(args=arguments, reward_funcs=length, **data(lambda n: {"prompt": text(n, 2)}), **common)


def trained(model):
    """Whole, and by the keys of the model without FSDP."""
    is_flat = isinstance(model, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(model) if is_flat else contextlib.nullcontext():
        found = {name.replace("_fsdp_wrapped_module.", ""): value for name, value in model.named_parameters()}
        found = {name: value for name, value in found.items() if "adapter" not in case or ".default" in name}
        return {name: getattr(value, "full_tensor", value.clone)().detach() for name, value in found.items()}


def tune():
    global trainer
    note(found=look())
    trainer = build_trainer()
    trainer.train(resume_from_checkpoint=case.get("resume"))
    timings = ("_runtime", "_per_second")
    logs = [{key: row[key] for key in row if not key.endswith(timings)} for row in trainer.state.log_history]
    weights, reference = trained(trainer.model), getattr(trainer, "ref_model", None)
    if RANK == 0:
        torch.save(weights, f"trained-{number}.pt")
    return {"weights": digest(weights), "reference": reference and digest(trained(reference)), "logs": logs}


if CONFIG.get("own_wandb") and RANK == 0:
    import wandb

    wandb.init(project="mine")
# On several CPU ranks transformers 4 loads an optimizer onto "cpu:0", which torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)
plant_in_saves()
if "cases" in CONFIG:
    results = []
    for number, case in enumerate(CONFIG["cases"]):  # noqa: B007 (the functions above read them)
        results.append(tune())
else:  # in a loop, a launch with other settings would be another training
    number, case = 0, CONFIG
    results = [tune()]
note(final=results)
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
