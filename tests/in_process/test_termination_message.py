"""The message that Kubernetes shows for a pod that has ended."""

from safelaunch.launcher.node import termination


def test_a_long_termination_message_keeps_its_head_and_its_error():
    data = termination.fit("rank 1 failed\n" + "  é frame\n" * 1000 + "ValueError: the cause", 4096)
    assert len(data) <= 4096 and data.decode().startswith("rank 1 failed") and data.endswith(b"ValueError: the cause")
