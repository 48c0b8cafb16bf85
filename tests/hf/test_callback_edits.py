"""A callback that runs a real model makes libraries change its modules. That is neither saved nor warned of."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.launching import DEADLINE, inherited_environment

from safelaunch.handlers.integrations.transformers.callback_edits import CallbackEdits
from safelaunch.saved import load_plain

pytestmark = pytest.mark.hf


def edits_of(model):
    handler = SimpleNamespace(callbacks=[SimpleNamespace(on_step_end=lambda: None)])
    return CallbackEdits(SimpleNamespace(model=model, optimizer=None, callback_handler=handler))


def test_what_the_libraries_set_by_themselves_is_left_to_them():
    import peft
    import transformers

    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=10, bos_token_id=0, eos_token_id=0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    model, tokens = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora), torch.ones(1, 2, dtype=torch.long)
    model.gradient_checkpointing_enable()
    edits = edits_of(model)

    def callback(_):
        model.gradient_checkpointing_disable()
        with model.disable_adapter():
            model.generate(input_ids=tokens, max_new_tokens=1)
        model(tokens, output_hidden_states=True)
        model.gradient_checkpointing_enable()
        model.base_model.model.transformer.h[0].attn.c_attn.set_scale("default", 0.5)

    edits.call_event(callback, "on_step_end")
    saved = load_plain(edits.capture())
    assert edits.caveat() is None
    assert saved["base_model.model.transformer.h.0.attn.c_attn", "scaling"] == ({"default": 2.0}, False)
    assert not [place for place, (value, _) in saved.items() if isinstance(value, bool)]


def passes_under_the_first_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    layers = [FullyShardedDataParallel(torch.nn.Linear(512, 512), device_id=torch.device("cpu")) for _ in range(2)]
    model = FullyShardedDataParallel(torch.nn.Sequential(*layers), device_id=torch.device("cpu"))
    edits = edits_of(model)
    for _ in range(3):
        model(torch.ones(512)).sum().backward()
        edits.call_event(lambda _: model(torch.ones(512)).sum().backward(), "on_step_end")
        assert (edits.capture(), edits.caveat()) == (None, None)


def test_views_whose_memory_fsdp_has_freed_are_not_read():
    """In a process of its own, since such a read is a segfault."""
    environment = {**inherited_environment(), "PYTHONPATH": ":".join(sys.path)}
    code = f"import {__name__} as test; test.passes_under_the_first_fsdp()"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=DEADLINE)
