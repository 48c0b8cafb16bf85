"""Events, reports and tracebacks in a bucket, which cannot append and may be out of reach."""

import json
import threading
from collections import Counter

import pytest
from support.launching import DEADLINE
from support.memory_storage import MemoryStorage

from safelaunch import segments
from safelaunch.errorfile import Traceback
from safelaunch.launcher.diagnosis.failures import Failure
from safelaunch.launcher.diagnosis.report import Report
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.launcher.storage.outbox import Outbox
from safelaunch.launcher.storage.recorder import Recorder, read_report
from safelaunch.launcher.tools.timeline import read_events
from safelaunch.locations import location
from safelaunch.messages import Fault
from safelaunch.notes import Noted

RUN = location("s3://bucket/run")


class WatchedStorage(MemoryStorage):
    def __init__(self):
        super().__init__()
        self.calls, self.largest = Counter(), 0
        self.error, self.refused = None, threading.Event()

    def put(self, path, data):
        if (error := self.error) is not None:  # the test ends the outage once it hears of a refusal
            self.refused.set()
            raise error
        self.largest = max(self.largest, len(data))
        super().put(path, data)

    def get(self, *arguments):
        self.calls["get"] += 1
        return super().get(*arguments)

    def list(self, folder):
        self.calls["list"] += 1
        return super().list(folder)


@pytest.fixture
def storage():
    return WatchedStorage()


@pytest.fixture
def agent(storage, tmp_path_factory):
    """Each has an empty disk, and this host's name."""
    return lambda: Recorder(
        RUN, Checkpoints(RUN / "checkpoints", print, storage), lambda: None, tmp_path_factory.mktemp("disk")
    )


def test_agents_of_one_host_name_lose_no_event_and_rewrite_no_large_object(agent, storage):
    agents = agent(), agent()
    for step in range(3000):
        agents[step % 2].event("checkpoint", step // 2000, "periodic", step=step)
    assert all(each.flush(DEADLINE) for each in agents)
    events = read_events(RUN, storage)
    assert sorted(event.step for event in events) == list(range(3000))
    assert len({event.node for event in events}) == 1
    assert segments.SEGMENT_BYTES / 2 < storage.largest <= segments.SEGMENT_BYTES


def test_a_new_machine_numbers_on_without_reading_an_event(agent, storage):
    assert agent().last_attempt() == (-1, False)
    first = agent()
    for attempt in range(300):
        first.event("attempt_started", attempt, "restart")
    first.event("job_ended", 299, "", status=1)
    assert first.flush(DEADLINE)
    storage.calls.clear()
    assert agent().last_attempt() == (299, False)
    assert storage.calls == {"list": 4}
    first.event("job_ended", 299, "", status=0)
    assert first.flush(DEADLINE) and agent().last_attempt() == (299, True)
    first.event("attempt_started", 300, "launch")
    assert first.flush(DEADLINE) and agent().last_attempt() == (300, False)


def test_what_happens_in_an_outage_is_sent_after_it(agent, storage, capsys):
    recorder, rows, storage.error = agent(), RUN / "transformers/sent.txt", OSError("down")
    report = Report(0, Failure(1, "host", "exception", "planted", "", 3, 1), (), (), {}, None)
    recorder.event("failure", 0, "planted")
    recorder.write_report(report, [])
    recorder.write_sent(Traceback(str(recorder.error_file(0, 1)), Fault("exception", "planted", "")))
    recorder.write_traceback(0, 1, Fault("signal", "killed", "", -9))
    for row in (b"1", b"2"):
        recorder.notes.hear(0, Noted(str(rows), row, "appended"))
    assert storage.refused.wait(DEADLINE) and not recorder.flush(0.05)
    storage.error = None
    assert recorder.flush(DEADLINE)
    assert [event.reason for event in read_events(RUN, storage)] == ["planted"]
    assert read_report(RUN, 0, storage) == report and storage.exists(RUN / "failures/attempt-0/report.txt")
    copy = storage.get(RUN / "failures/attempt-0/rank-1.json")
    assert copy == recorder.error_file(0, 1).read_bytes() and json.loads(copy)["message"]["message"] == "planted"
    assert segments.read_appended(storage, rows) == b"12"
    assert capsys.readouterr().err.count("are kept, and sent later") == 1


def test_a_long_outage_costs_the_oldest_records_and_says_so(storage, capsys):
    outbox, storage.error = Outbox(RUN, most_bytes=10 << 20), OSError("down")
    for path in (RUN / str(number) for number in range(100)):
        outbox.add(path, 1 << 20, lambda path=path: storage.put(path, b""))
    storage.error = None
    assert outbox.flush(DEADLINE)
    sent = storage.list(RUN)
    assert "99" in sent and len(sent) <= 10
    assert "was out of reach for too long" in capsys.readouterr().err


def test_an_agent_does_not_wait_at_its_end_for_a_bucket_that_refuses_its_keys(agent, storage):
    recorder, storage.error = agent(), PermissionError("expired")
    recorder.event("job_ended", 0, "", status=1)
    flushing = threading.Thread(target=recorder.flush, args=(10 * DEADLINE,), daemon=True)
    flushing.start()
    flushing.join(DEADLINE)
    storage.error = None
    assert not flushing.is_alive()
