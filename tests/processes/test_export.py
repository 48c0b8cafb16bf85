"""`safelaunch export` of a step, of a folder and of the model alone. The safetensors library judges that format."""

import importlib.util
import os
import shutil
import sys

import pytest
import torch
from support.launching import FIXTURES, launch, manifest, write_script

from safelaunch import weights
from safelaunch.launcher import cli


@pytest.fixture
def load_file():
    if importlib.util.find_spec("safetensors") is None:
        (pytest.fail if os.environ.get("SAFELAUNCH_NO_SKIP") else pytest.skip)("safetensors is not installed")
    return importlib.import_module("safetensors.torch").load_file


@pytest.fixture
def export(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, and returns its status and what it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(weights, "PART_BYTES", 100)  # so that small tensors have many parts
    return lambda *arguments: (cli.run(["export", *map(str, arguments)]), capfd.readouterr().err)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype and torch.equal(found[key], tensor), key


MODELS = """
    import glob, time, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import Shard
    from safelaunch.handlers import protect

    def tied():
        model = nn.Sequential(nn.Embedding(37, 6), nn.Linear(6, 6), nn.Linear(6, 37, bias=False))
        model[2].weight = model[0].weight
        return model

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    odd = nn.ModuleDict({"tied": tied().bfloat16(), "conv": nn.Conv2d(3, 9, 3), "norm": nn.BatchNorm1d(3)})
    odd.conv.to(memory_format=torch.channels_last)
    odd.turned, odd.scalar = nn.Parameter(torch.randn(9, 7).double().t()), nn.Parameter(torch.randn(()))
    odd.register_buffer("mask", torch.rand(300, 301) > 0.5)
    odd.register_buffer("empty", torch.zeros(0, 3))
    plain, mesh = {"odd": odd, "rows": tied(), "columns": tied(), "flat": tied()}, init_device_mesh("cpu", (2,))
    start = {name: {k: v.clone() for k, v in model.state_dict().items()} for name, model in plain.items()}
    fully_shard(plain["rows"], mesh=mesh)
    fully_shard(plain["columns"], mesh=mesh, shard_placement_fn=lambda weight: Shard(weight.ndim - 1))
    models = {**plain, "flat": FullyShardedDataParallel(plain["flat"], device_id=torch.device("cpu"))}
    if dist.get_rank() == 0:
        torch.save(start, "start.pt")
    guard = protect(**models)
    for step in range(3):
        with guard.updating(), torch.no_grad():
            for weight in (weight for model in models.values() for weight in model.parameters()):
                weight *= 2
        guard.commit()
        while step == 0 and not glob.glob("run/checkpoints/*/manifest.json"):
            time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of three steps, each of which doubles the weights, and its models' state dicts at any step."""
    directory = tmp_path_factory.mktemp("export")
    flags = "--nproc-per-node=2", "--local-addr=127.0.0.1", "--run-dir=run", "--checkpoint-every=1steps"
    result = launch(directory, *flags, write_script(directory, MODELS)).succeeded()

    def state(name, step):
        start = torch.load(directory / "start.pt")[name]
        buffers = ("mask", "empty", "norm.running", "norm.num")
        return {key: value if key.startswith(buffers) else value * 2**step for key, value in start.items()}

    return result, state


@pytest.mark.parametrize("name", ["odd", "rows", "columns", "flat"])
def test_a_model_alone_in_either_format(trained, export, load_file, name):
    result, state = trained
    assert export(result.run_dir, "newest.safetensors", "--model", name)[0] == 0
    assert_same(load_file("newest.safetensors"), state(name, 3))
    assert export(result.run_dir, "first.pt", "--step=1", "--model", name)[0] == 0
    assert_same(torch.load("first.pt"), state(name, 1))


def test_a_folder_that_was_copied_out_of_its_run(trained, export, load_file):
    result, state = trained
    (first,) = (folder for folder in result.checkpoints() if manifest(folder)["step"] == 1)
    copy = shutil.copytree(first, "best")
    assert export(copy, "all.pt")[0] == export(copy, "odd.safetensors", "--model=odd")[0] == 0
    assert_same(torch.load("all.pt")["rows"], state("rows", 1))
    assert_same(load_file("odd.safetensors"), state("odd", 1))
    assert export(copy, "other.pt", "--step=3")[0] == 2
    with open(f"best/{next(name for name in manifest(first)['files'] if name.startswith('__'))}", "r+b") as file:
        file.write(b"damage")
    status, said = export(copy, "other.pt")
    assert status == 1 and "damaged" in said and not os.path.exists("other.pt")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["out.pt", "--step=7"], "no checkpoint of step 7; it has steps 1, "),
        (["out.pt", "--model-only"], "several models: odd, rows, columns, flat; choose one with --model"),
        (["out.safetensors"], "several models"),
        (["out.safetensors", "--model=ema"], "no model named 'ema'; it has odd, rows"),
    ],
)
def test_what_is_not_there_gets_the_list_of_what_is(trained, export, arguments, said):
    status, text = export(trained[0].run_dir, *arguments)
    assert status == 2 and said in text and not os.listdir()


@pytest.mark.parametrize("fixture", ["format-1", "format-1-sharded", "format-1-lightning"])
def test_runs_of_the_release(export, load_file, fixture):
    run = shutil.copytree(FIXTURES / fixture, "run")
    for arguments in (["all.pt"], ["model.pt", "--model-only"], ["model.safetensors"]):
        assert export(run, *arguments)[0] == 0
    whole = torch.load("all.pt", weights_only=False)
    expected = whole["state_dict" if "lightning" in fixture else "model"]
    assert expected["weight"].any()
    assert_same(torch.load("model.pt"), expected)
    assert_same(load_file("model.safetensors"), expected)


AVERAGED = """
    import lightning.pytorch as pl, torch
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Model(BoringModel):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

        def on_train_batch_end(self, *_):
            average = self.trainer.callbacks[0]._average_model.module
            torch.save({"average": average.state_dict()}, "expected.pt")

    averaging = pl.callbacks.WeightAveraging()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    pl.Trainer(accelerator="cpu", max_steps=3, callbacks=[averaging], **quiet).fit(model := Model())
    torch.save({**torch.load("expected.pt"), "model": model.state_dict()}, "expected.pt")
"""


@pytest.mark.slow
def test_a_lightning_fit_with_averaged_weights(tmp_path, export, load_file):
    result = launch(tmp_path, "--run-dir=run", write_script(tmp_path, AVERAGED)).succeeded()
    for name, expected in torch.load("expected.pt").items():
        assert export("run", f"{name}.safetensors", "--model", name)[0] == 0
        assert_same(load_file(f"{name}.safetensors"), expected)
    assert export(result.checkpoints()[-1], "in.ckpt")[0] == 0
    assert torch.load("in.ckpt", weights_only=False)["hyper_parameters"] == {"width": 3}
    status, said = export(shutil.copytree(result.checkpoints()[-1], "copy"), "out.ckpt")
    assert status == 0 and "no hyperparameters" in said


ONE_TABLE = """
    import torch
    from safelaunch.handlers import protect
    protect(model=torch.nn.Embedding.from_pretrained(torch.ones(1 << 17, 1 << 10))).commit()
"""
MEASURED = """
    import re, safelaunch.export
    from safelaunch.launcher import cli
    peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
    before = peak()
    assert cli.run(["export", "run", "out.safetensors"]) == 0
    print(peak() - before)
"""


@pytest.mark.slow
def test_a_tensor_of_512_mib_is_streamed(tmp_path, load_file):
    launch(tmp_path, "--run-dir=run", write_script(tmp_path, ONE_TABLE)).succeeded()
    grown = launch(tmp_path, write_script(tmp_path, MEASURED, "measured.py"), launcher="python").succeeded().stdout
    assert int(grown) < 200
    weight = load_file(tmp_path / "out.safetensors")["weight"]
    assert weight.shape == (1 << 17, 1 << 10) and weight.min() == weight.max() == 1
