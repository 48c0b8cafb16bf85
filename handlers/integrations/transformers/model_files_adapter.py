"""What `save_pretrained` would write of a live model, apart from the weights, and which keys it would give those."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...torch_adapter import flat_shards
from .trainer_adapter import routed

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
_SET_BY_SAVING = "architectures", "dtype", "torch_dtype"  # in the live configuration, which a resume restores


def bare_key(key: str) -> str:
    return _WRAPPERS.sub("", key)


def bare_model(trainer: Any) -> Any:
    model = trainer.model
    while True:
        if "_orig_mod" in model._modules:
            model = model._orig_mod
        elif type(model).__name__ in ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"):
            model = model.module
        else:
            return model


def has_adapters(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and (isinstance(model, peft.PeftModel) or getattr(model, "_hf_peft_config_loaded", False))


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, sys.modules["transformers"].PreTrainedModel)


def keys_left_out(model: Any) -> list[str]:
    """The second names of tied weights, and what the model asks not to be saved."""
    if not _is_pretrained(model):
        return []
    patterns = [
        re.escape(f"{bare_key(f'{path}.')}" if path else "") + f".*(?:{pattern})"
        for path, module in model.named_modules()
        for pattern in getattr(module, "_tied_weights_keys", None) or ()
    ]
    names: dict[int, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(bare_key(key))
    left_out = list(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for keys in (keys for keys in names.values() if len(keys) > 1):
        tied = [key for key in keys if any(re.match(pattern, key) for pattern in patterns)]
        left_out += tied[1:] if tied == keys else tied
    return left_out


def _tokenizer(trainer: Any) -> Any:
    tokenizer = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if tokenizer is None else tokenizer


def fingerprint(trainer: Any, model: Any) -> str:
    """Tells whether the script has changed what is kept, at far less than the cost of writing a tokenizer."""
    tokenizer = _tokenizer(trainer)
    configs: list[Any] = [getattr(model, "config", None), getattr(model, "generation_config", None)]
    configs += model.peft_config.values() if has_adapters(model) else ()
    facts = [
        [config.to_dict() | dict.fromkeys(_SET_BY_SAVING) for config in configs if hasattr(config, "to_dict")],
        model.dtype if _is_pretrained(model) else None,
        [getattr(tokenizer, name, None) for name in ("name_or_path", "chat_template", "special_tokens_map")],
        len(tokenizer) if hasattr(tokenizer, "__len__") else None,
        [type(model).__name__, [name for name, _ in model.named_parameters()]],
        [fsdp_settings(trainer), list(trainer.state.stateful_callbacks)],
    ]
    text = json.dumps(facts, skipkeys=True, default=lambda v: sorted(map(str, v)) if isinstance(v, set) else str(v))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fsdp_settings(trainer: Any) -> dict[str, Any]:
    """What decides the files that a `Trainer` under FSDP resumes from. Empty for any other."""
    if not trainer.is_fsdp_enabled:
        return {}
    plugin, model = trainer.accelerator.state.fsdp_plugin, bare_model(trainer)
    active = getattr(model, "active_adapter", None)
    return {
        "version": getattr(plugin, "fsdp_version", 1),
        "sharded": "SHARDED" in str(plugin.state_dict_type),
        "adapter": active if isinstance(active, str) and active != "default" else ".",
        "flat": {
            bare_key(key): bare_key(key.removesuffix("_flat_param") + parameter._fqns[0])
            for key, parameter in model.named_parameters()
            if key.endswith("_flat_param")
        },
    }


@contextlib.contextmanager
def _without_collectives(model: Any, state: dict[str, torch.Tensor]) -> Iterator[None]:
    """PEFT asks the modules that it saves whole for their `state_dict`, which FSDP gathers from all ranks."""

    def part(prefix: str) -> dict[str, torch.Tensor]:
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    with contextlib.ExitStack() as patches:
        for path, module in model.named_modules():
            if path.split(".")[-2:-1] == ["modules_to_save"]:
                patches.enter_context(routed(module, "state_dict", lambda _, path=path: part(bare_key(f"{path}."))))
        yield


def adapter_keys(trainer: Any, model: Any) -> dict[str, dict[str, str | None]]:
    """For each adapter's folder, the key in the model of each key in its file. None for a tensor that is computed."""
    peft = sys.modules["peft"]
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    markers = {bare_key(key): torch.empty(tensor.shape, device="meta") for key, tensor in tensors}
    for _, flat in flat_shards(trainer.model_wrapped):  # whose members the first FSDP may have taken off the model
        shapes = {name: shape for name, shape in flat["parts"] if name is not None}
        shapes.update((alias, shapes[original]) for alias, original in flat["tied"])
        markers.update((bare_key(name), torch.empty(shape, device="meta")) for name, shape in shapes.items())
    markers = {key: marker for key, marker in markers.items() if not key.endswith("_flat_param")}
    sources = {id(marker): key for key, marker in markers.items()}
    found, prefix = {}, "" if isinstance(model, peft.PeftModel) else "base_model.model."
    for folder, name in _adapter_folders(model).items():
        config = model.peft_config[name]
        if config.is_prompt_learning:  # its file has the encoder's output, and asking for that may draw random numbers
            is_plain = config.peft_type == "PROMPT_TUNING" or getattr(config, "prefix_projection", None) is False
            is_plain = is_plain and config.num_transformer_submodules == 1 and not config.modules_to_save
            found[folder] = {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight" if is_plain else None}
        else:
            with _without_collectives(model, markers):
                state = peft.get_peft_model_state_dict(model, state_dict=dict(markers), adapter_name=name)
            found[folder] = {prefix + key: sources.get(id(value)) for key, value in state.items()}
    return found


def _adapter_folders(model: Any) -> dict[str, str]:
    if isinstance(model, sys.modules["peft"].PeftModel):
        return {"." if name == "default" else name: name for name in model.peft_config}
    return {".": model.active_adapters()[0]}


def write_descriptions(trainer: Any, model: Any, folder: Path) -> None:
    """The configurations, the tokenizer and the arguments. Saving changes a configuration, so copies are saved."""
    if has_adapters(model):
        for inner, name in _adapter_folders(model).items():
            config, base = copy.deepcopy(model.peft_config[name]), getattr(model, "get_base_model", lambda: model)()
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            config.save_pretrained(str(folder / inner), auto_mapping_dict=None if config.task_type else mapping)
    elif _is_pretrained(model):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = str(model.dtype).removeprefix("torch.")
        if getattr(model, "_auto_class", None) is not None:  # its code came from the Hub
            sys.modules["transformers.dynamic_module_utils"].custom_object_save(model, str(folder), config=config)
        config.save_pretrained(str(folder))
        if model.can_generate():  # its `save_pretrained` refuses settings that merely have no effect
            model.generation_config.to_json_file(folder / "generation_config.json")
    if (tokenizer := _tokenizer(trainer)) is not None:
        tokenizer.save_pretrained(str(folder))
    torch.save(trainer.args, folder / "training_args.bin")
