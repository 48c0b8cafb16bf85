"""DeepSpeed engines through faults, against torchrun with none. All on CPUs, with gloo.

Starting DeepSpeed takes longer than training, so one launch trains several variants in turn.
"""

import os

import pytest
import torch
from support.launching import BIN, fault, launch, manifest, train

from safelaunch import export

pytestmark = pytest.mark.hf

# With two batches in a step and five in an epoch, step 3 of a bare engine has a batch of each of the first two epochs.
IN_WINDOW, BEFORE_UPDATE = fault("exception", 1, 3, "last_batch"), fault("exception", 0, 5, "before_update")
IN_UPDATE, KILL = fault("exception", 1, 8, "in_update"), fault("kill", 0, 8, "first_batch")
ENV = {"DS_ACCELERATOR": "cpu"}


def run(directory, script="zero.py", flags=(), env=ENV, **config):
    return train(directory, script, flags=["--snapshot-every=6steps", *flags], env=env, **config)


class Comparison:
    """Each variant is a name with its configuration and its faults. They all must end as they do under torchrun."""

    def __init__(self, directory, script, variants, skips_finished=False, env=ENV):
        calm, faulty, attempt = [{"name": name, **config} for name, (config, *_) in variants.items()], [], 0
        for variant, (_, planted, _) in zip(calm, variants.values(), strict=True):
            faults = [{**one, "attempt": number} for number, one in enumerate(planted, attempt)]
            faulty.append({**variant, "faults": faults, "first_attempt": attempt})
            attempt += len(faults)
            faulty[-1].update({"last_attempt": attempt} if skips_finished else {})
        self.wanted = train(directory / "calm", script, launcher="torchrun", env=env, variants=calm).succeeded()
        got = run(directory / "faulty", script, [f"--max-restarts={attempt}"], env, variants=faulty).succeeded()
        self.got, last = got, {manifest(folder)["call"]: folder for folder in got.checkpoints()}
        self.checkpoints = dict(zip(variants, (last[call] for call in sorted(last)), strict=True))
        assert got.stderr.count("resumed at step") == attempt and "settings differ" not in got.stderr, got
        assert all(manifest(folder)["exact"] for folder in got.checkpoints()), got
        for name in variants:
            for rank in range(2):
                assert got.notes(name, rank)[0] == self.wanted.notes(name, rank)[0], name
            self._assert_exports_whole(name)

    def warnings(self):
        return [line for line in self.got.stderr.splitlines() if line.startswith("safelaunch: warning")]

    def weights(self, name):
        """As DeepSpeed itself gathers them."""
        return torch.load(self.wanted.directory / f"{name}.pt")

    def _assert_exports_whole(self, name):
        from safetensors.torch import load_file

        with export.opened(self.checkpoints[name]) as saved:
            model, file = export.choose_model(saved, None), self.got.directory / f"{name}.safetensors"
            state = dict(model.state(saved))
            export.save_safetensors(model.lazy_state(saved), 0, file)
        torch.testing.assert_close(load_file(file), state, rtol=0, atol=0)
        # Of some engines DeepSpeed gives only the working copies, which are the masters rounded.
        wanted = self.weights(name)
        assert all(value.dtype == torch.float32 for key, value in state.items() if key.startswith("head."))
        torch.testing.assert_close({key: state[key].to(wanted[key].dtype) for key in state}, wanted, rtol=0, atol=0)

    def assert_redone(self, variants):
        """Each variant's last item has the numbers of the batches that rank 0 works on a second time."""
        for name, (_, _, again) in variants.items():
            got, wanted = (result.notes(f"{name} batch") for result in (self.got, self.wanted))
            assert sorted(got) == sorted(wanted + again), (name, self.got)


def assert_resumed_at(runs, variants):
    """Each variant's last item has the engine's step after each restart."""
    for name, (_, _, steps) in variants.items():
        assert runs.got.notes(f"{name} resumed") == [0, *steps], runs.got
    # The script seeds the generators for each call, so passing over the finished ones does no harm.
    assert all("has skipped a call" in line for line in runs.warnings()), runs.got


@pytest.mark.parametrize("stages", [(0, 1), (2, 3)], ids=["stages 0 and 1", "stages 2 and 3"])
def test_each_kind_of_engine_resumes_bit_for_bit_and_exports_whole(tmp_path, stages):
    # A snapshot is due every 6 commits, which is at the engine's step 6 whether they count batches or steps.
    in_fp32 = {"data_types": {"grad_accum_dtype": "fp32"}}
    late_kill = fault("kill", 0, 8, "last_batch")  # for windows of one batch
    variants = {
        "stage 0": ({"stage": 0}, [KILL], [7]),
        "stage 0 in fp16": ({"stage": 0, "precision": "fp16"}, [IN_WINDOW], [2]),
        "stage 1 in bf16": ({"stage": 1, "precision": "bf16", "engine": in_fp32}, [IN_WINDOW], [2]),
        "stage 1": ({"stage": 1, "by_parts": True, "halves_batch_at": 4}, [BEFORE_UPDATE, late_kill], [4, 6]),
        "stage 2 in bf16": (
            {"stage": 2, "precision": "bf16", "zero": {"round_robin_gradients": True}},
            [IN_WINDOW, IN_UPDATE],
            [2, 6],
        ),
        "stage 2 in fp16": ({"stage": 2, "precision": "fp16"}, [BEFORE_UPDATE], [4]),
        "stage 3": ({"stage": 3, "by_parts": True}, [IN_WINDOW], [2]),
        "stage 3 in bf16": ({"stage": 3, "precision": "bf16"}, [BEFORE_UPDATE, KILL], [4, 6]),
    }
    variants = {name: variant for name, variant in variants.items() if variant[0]["stage"] in stages}
    runs = Comparison(tmp_path, "zero.py", variants, skips_finished=True)
    assert_resumed_at(runs, variants)
    assert all(runs.wanted.notes(name)[0]["counters"][3] for name in variants if "fp16" in name), "no step overflowed"


@pytest.mark.skipif(not os.environ.get("TORCH_EXTENSIONS_DIR"), reason="it compiles for minutes, into that folder")
def test_an_offloaded_optimizer_resumes_bit_for_bit(tmp_path):
    offloaded = {"optimizer": "offloaded", "zero": {"offload_optimizer": {"device": "cpu"}}, "epochs": 8}
    late = fault("exception", 1, 15, "last_batch")
    variants = {f"stage {stage}": ({"stage": stage, **offloaded}, [IN_WINDOW, late], [2, 14]) for stage in (2, 3)}
    env = {**ENV, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}  # for ninja
    assert_resumed_at(Comparison(tmp_path, "zero.py", variants, skips_finished=True, env=env), variants)


def test_another_world_size_or_stage_is_refused_and_the_checkpoint_exports(tmp_path):
    before = run(tmp_path, stage=2, epochs=2).succeeded().checkpoints()
    for config, why in (({"stage": 3}, "cannot resume under ZeRO stage 3"), ({"stage": 2, "ranks": 1}, "on 2 ranks")):
        result = run(tmp_path, **config)
        assert result.status == 2 and why in result.stderr and result.checkpoints() == before, result
    done = launch(tmp_path, "export", "run", "whole.pt").succeeded()
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    torch.testing.assert_close(dict(whole["model"]), torch.load(tmp_path / "only.pt"), rtol=0, atol=0)
    assert "model.<optimizer>" not in whole and "not the state of an optimizer" in done.stderr


def test_each_stage_resumes_under_lightning(tmp_path):
    variants = {
        "stage 1": ({"stage": 1}, [fault("exception", 1, 5, "validation")], []),
        "stage 2": ({"stage": 2}, [fault("kill", 0, 9, "first_batch")], [14, 15]),
        "stage 3": ({"stage": 3}, [IN_WINDOW], [4, 5]),
    }
    runs = Comparison(tmp_path, "zero_lit.py", variants)
    assert all("on_save_checkpoint" in line for line in runs.warnings()), runs.got
    runs.assert_redone(variants)


def test_each_stage_resumes_under_a_trainer_and_exports_a_folder(tmp_path):
    from transformers import AutoModelForCausalLM

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    in_evaluation, in_save = fault("exception", 0, 4, "evaluation"), fault("exception", 1, 8, "save")
    variants = {
        "stage 1": ({"trainer": True, "stage": 1}, [in_evaluation, in_save], []),
        "stage 2": ({"trainer": True, "stage": 2, "arguments": best}, [KILL], [12, 13]),
        "stage 3": ({"trainer": True, "stage": 3}, [fault("exception", 1, 5, "last_batch")], [8, 9]),
    }
    runs = Comparison(tmp_path, "zero_prepared.py", variants)
    assert not runs.warnings(), runs.got
    runs.assert_redone(variants)
    for name in variants:
        folders = [result.directory / name for result in (runs.got, runs.wanted)]
        got, wanted = ({path.relative_to(top) for path in top.rglob("*")} for top in folders)
        assert got == wanted, "the Trainer's own checkpoints are not torchrun's"
        folder = export.assemble(runs.checkpoints[name])
        folder.write(folder.contents, tmp_path / name)
        model, found = AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(found.values()), found
        torch.testing.assert_close(dict(model.state_dict()), runs.weights(name), rtol=0, atol=0)


def test_an_engine_that_accelerate_has_prepared_resumes(tmp_path):
    variants = {"only": ({"stage": 2}, [fault("exception", 1, 4, "last_batch"), KILL], [6, 7, 12, 13])}
    runs = Comparison(tmp_path, "zero_prepared.py", variants)
    runs.assert_redone(variants)
    assert not runs.warnings(), runs.got


def test_what_cannot_be_protected_is_refused_by_protect_and_runs_under_a_trainer(tmp_path):
    variants = [{"zero": {"zero_quantized_nontrainable_weights": True}}, {"moved": "random_ltd_enabled"}]
    refused = run(tmp_path / "protect", stage=1, ranks=1, refused=True, variants=variants).succeeded()
    unknown, moved = refused.notes("refusal")
    assert "with quantized frozen weights" in unknown and "DeepSpeed 0.20" in moved and "random_ltd_enabled" in moved
    result = run(tmp_path / "fit", "zero_lit.py", ["--no-deepspeed"], name="only", stage=1, ranks=1).succeeded()
    assert result.stderr.count("is a DeepSpeed engine, and --no-deepspeed") == 1, result
    assert result.notes("only") and not result.checkpoints()
