"""Passing over batches under the real launcher."""

import ast
import shutil

import pytest
from support.launching import FIXTURES, SCRIPTS, launch, train, write_script

SLOW_STREAM = """
import time
import torch
import torch.distributed as dist
from safelaunch.handlers import ResumableLoader, Rewind, protect

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(64):
            time.sleep(0.1 if number > 2 and dist.get_rank() == 1 else 0)
            yield torch.tensor([float(number)])

class Loader(torch.utils.data.DataLoader):
    def __iter__(self):
        return iter(self.dataset)

dist.init_process_group("gloo")
model, loader = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), ResumableLoader(Loader(Stream()))
guard = protect(model=model, loader=loader, seen=(seen := {"numbers": []}))
for batch in loader:
    loss = model(batch).sum()
    if batch.item() == 2:
        raise Rewind(steps=0, skip_batches=60)
    loss.backward()
    seen["numbers"].append(int(batch))
    guard.commit()
if dist.get_rank() == 0:
    print(seen["numbers"])
"""


@pytest.mark.slow
def test_a_long_skip_is_no_hang_for_the_rank_that_waits(tmp_path):
    flags = "--nproc-per-node=2", "--hang-timeout=3", "--run-dir=run"
    result = launch(tmp_path, *flags, write_script(tmp_path, SLOW_STREAM)).succeeded()
    assert result.stdout.strip() == "[0, 1, 62, 63]"
    assert "no rank has made progress" not in result.stderr


@pytest.mark.parametrize(
    ("script", "source", "last"),
    [("spiky.py", "`loader`", "epoch 1, index 0"), ("spiky_lit.py", "the training data", "epoch 0, index 8")],
)
def test_a_strict_resume_takes_a_skip_and_the_report_says_so(tmp_path, undisturbed, script, source, last):
    result = train(tmp_path, script, flags=["--strict-resume"], bad=[7], rewind={"steps": 0, "skip_batches": 3})
    assert result.succeeded().finals() == undisturbed(script, leave_out=[7, 8, 9])
    assert result.stderr.count(f"safelaunch: passed over 3 batches of {source}, from epoch 0, index 6 to {last}\n") == 1
    recovery = result.report()["recovery"]
    assert (recovery["check"], recovery["exact"]) == ("batches were passed over", True)


def test_a_script_with_no_protected_loader_is_refused(tmp_path):
    result = train(tmp_path, "spiky.py", no_loader=True, bad=[3], rewind={"steps": 0, "skip_batches": 3})
    assert result.status == 2 and "since the script protects no loader. Wrap" in result.stderr


def after_batches(indexes, rate, initial, start):
    """The fixtures' weights after SGD with a momentum of a half, on rows of a table that counts from `start`."""
    values, velocity = [initial, initial], [0, 0]
    for step, index in enumerate(indexes):
        velocity = [old / 2 + start + 2 * index + column for column, old in enumerate(velocity)]
        values = [value - rate**step * speed for value, speed in zip(values, velocity, strict=True)]
    return values


@pytest.mark.slow
def test_batches_are_passed_over_in_the_runs_of_the_first_release(tmp_path):
    flags = "--resume-from=3", "--skip-batches=2"
    shutil.copytree(FIXTURES / "format-1", tmp_path / "plain")
    result = launch(tmp_path, "--nproc-per-node=2", "--run-dir=plain", *flags, SCRIPTS / "fixture.py", 6).succeeded()
    assert result.stdout.startswith(str([after_batches([0, 1, 2, 1, 2, 3], 0.5, initial=1, start=1)]))
    shutil.copytree(FIXTURES / "format-1-lightning", tmp_path / "lit")
    result = launch(tmp_path, "--run-dir=lit", *flags, SCRIPTS / "fixture_lightning.py", -1).succeeded()
    assert ast.literal_eval(result.stdout.rpartition(" ")[0]) == after_batches(
        [0, 1, 2, 1, 2, 3], 1, initial=0, start=0
    )
