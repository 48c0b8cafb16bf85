"""What an agent tells a new worker of the small files that integrations keep in the run directory."""

import pytest

from safelaunch.launcher.storage.run_notes import RunNotes
from safelaunch.notes import Noted

NODES = ["a", "b"]


@pytest.fixture
def waiting():
    """What is to be appended on a storage that is stalled."""
    return []


@pytest.fixture
def notes(waiting):
    (notes := RunNotes(lambda *addition: waiting.append(addition))).begin(0, NODES)
    notes.hear(0, Noted("places", None, "read"))
    return notes


def test_a_write_counts_when_the_leader_passes_it_on_and_no_slower_read_undoes_it(notes):
    """Lightning's ranks would enter different collectives if only the writer's node knew of it."""
    notes.hear(0, written := Noted("places", b"new", "written"))
    assert notes.for_rank(0) == {"places": None}
    notes.replace(written)
    notes.hear(1, Noted("places", None, "read"))
    assert notes.for_rank(0) == notes.for_rank(1) == {"places": b"new"}


@pytest.mark.parametrize(("attempt", "nodes", "kept"), [(1, NODES, True), (1, ["a", "c"], False), (2, NODES, False)])
def test_they_are_kept_only_for_the_next_attempt_of_the_same_nodes(notes, attempt, nodes, kept):
    notes.hear(0, Noted("rows", b"1", "own"))
    notes.begin(attempt, nodes)
    assert notes.for_rank(0) == ({"places": None, "rows": b"1"} if kept else {})


def test_a_ranks_own_file_has_what_is_appended_before_the_storage_does(notes, waiting, tmp_path):
    (path := tmp_path / "rows").write_bytes(b"1")
    for data, how in ((b"1", "own"), (b"2", "appended"), (b"3", "appended")):
        notes.hear(0, Noted(str(path), data, how))
    assert notes.for_rank(0)[str(path)] == b"123" and str(path) not in notes.for_rank(1) and path.read_bytes() == b"1"
    notes.forget_own()
    assert waiting == [(path, b"2"), (path, b"3")] and notes.for_rank(0) == {"places": None}
