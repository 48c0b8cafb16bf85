"""A frozen base is written once, through periodic checkpoints, rescues, restarts and the final save."""

import hashlib
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.launching import SCRIPTS, fault, free_port, in_turn, launch, manifest, train

from .test_two_agents import together

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LAYER = 4 * 512 * 512
FLAGS = ["--checkpoint-every=2steps", "--snapshot-every=1steps", "--keep-checkpoints=99"]


def bytes_on_disk(result):
    files = (path.stat() for path in result.run_dir.glob("checkpoints/*/*"))
    return sum({status.st_ino: status.st_size for status in files}.values())


def check_with_torch(result):
    """Each checkpoint must hold what the script had at its step."""
    states = dict(result.notes("state"))
    for folder in result.checkpoints():
        expected = states[manifest(folder)["step"]]
        shapes = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        state = {key: torch.empty(shapes[f"model.{key}"].size) for key in expected}
        dcp.load({"model": state}, checkpoint_id=folder)
        assert {key: hashlib.sha256(tensor.numpy()).hexdigest() for key, tensor in state.items()} == expected, folder


@pytest.mark.parametrize(
    ("layout", "nodes"),
    [("ddp", 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in (("fsdp2", 2), ("ddp", 2)))],
)
def test_the_base_is_written_once_and_an_edit_behind_torchs_back_once_more(tmp_path, undisturbed, layout, nodes):
    """The kill leaves one rank to write all under DDP, and a snapshot under FSDP."""
    config = {"layout": layout, "steps": 9, "sly": [4]}
    faults = in_turn(fault("exception", 0, 6, "forward"), fault("kill", 1, 8, "forward"))
    if nodes == 1:
        result = train(tmp_path, "frozen.py", flags=FLAGS, every=2, faults=faults, **config)
    else:
        text = json.dumps({"out": str(tmp_path), "every": 2, "faults": faults, **config})
        meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--run-dir=run"]
        result, _ = together(tmp_path, *[[*meeting, *FLAGS, SCRIPTS / "frozen.py", text]] * 2)
    assert result.succeeded().finals() == undisturbed("frozen.py", **config)
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [2, 4, 6, 7, 8, 9]
    check_with_torch(result)
    # The edited layer goes with the moving pieces until it has been still again, and then into a file of its own.
    assert 4 * LAYER < bytes_on_disk(result) < 8 * LAYER
    newest = result.checkpoints()[-1]
    assert sum(path.stat().st_size for path in newest.iterdir() if path.stat().st_nlink == 1) < LAYER / 8


def test_pruning_breaks_no_other_checkpoint_and_a_relaunch_links_too(tmp_path):
    flags = ["--checkpoint-every=2steps", "--keep-checkpoints=1"]
    first = train(tmp_path, "frozen.py", flags=flags, layout="fsdp2", steps=3, every=2).succeeded()
    old = first.checkpoints()[0]
    inodes = {path.name: path.stat().st_ino for path in old.glob("still-*")}
    second = train(tmp_path, "frozen.py", flags=flags, layout="fsdp2", steps=9, every=2).succeeded()
    new = second.checkpoints()[-1]
    assert not old.exists()
    assert len(inodes) == 2 and {path.name: path.stat().st_ino for path in new.glob("still-*")} == inodes
    check_with_torch(second)


@pytest.mark.slow
@pytest.mark.parametrize("finder", ["launch", "listing"])
def test_a_file_that_was_found_damaged_is_not_linked_again(tmp_path, finder):
    config = {"ranks": 1, "layout": "ddp", "every": 2, "flags": FLAGS}
    result = train(tmp_path, "frozen.py", steps=3, **config).succeeded()
    (still,) = result.checkpoints()[-1].glob("still-*")
    whole = still.read_bytes()
    still.write_bytes(whole[:9999] + bytes(8) + whole[10007:])
    if finder == "launch":
        assert "does not match its checksum" in train(tmp_path, "frozen.py", steps=5, **config).stderr
    else:
        assert launch(tmp_path, "checkpoints", "run", "--verify").status == 1
    still.write_bytes(whole)  # as a weak sector may read well the next time
    result = train(tmp_path, "frozen.py", steps=5, **config).succeeded()
    assert len({path.name for path in result.run_dir.glob("checkpoints/*/still-*")}) == 2
    check_with_torch(result)


@pytest.mark.slow
def test_under_lightning_a_layer_that_thaws_is_saved_and_the_others_are_linked(tmp_path, undisturbed):
    faults = in_turn(fault("exception", 0, 3, "forward"), fault("exception", 0, 6, "forward"))
    result = train(tmp_path, "frozen_lit.py", ranks=1, flags=["--keep-checkpoints=9"], faults=faults).succeeded()
    assert result.finals() == undisturbed("frozen_lit.py", ranks=1)
    assert len({path.stat().st_ino for path in result.run_dir.glob("checkpoints/*/still-*")}) == 1
    assert len(result.checkpoints()) > 1 and all(any(folder.glob("still-*")) for folder in result.checkpoints())
