"""Links between agents on loopback, and the pulses that a node sums up for them."""

import socket

import pytest

from safelaunch import messages as m
from safelaunch.launcher.cluster.network import Network
from safelaunch.launcher.leader.ranks import Everyone
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.node.pulses import PulseBatch
from safelaunch.launcher.protocol.membership import Node
from safelaunch.launcher.protocol.orders import Say, Start

DEADLINE = 60


def listening(node_seconds=DEADLINE):
    loop, listener, accepted = Loop(None), socket.create_server(("127.0.0.1", 0)), []
    network = Network(loop, listener, node_seconds)
    network.incoming.subscribe(accepted.append)
    return loop, network, listener.getsockname(), accepted


def test_all_that_was_sent_before_a_close_arrives_in_order():
    loop, network, address, accepted = listening()
    link, sent = network.connect(*address), [Say(str(number) * 1000) for number in range(2000)]
    for message in sent:
        link.send(message)
    link.close()
    link.send(Say("too late"))
    assert loop.until(lambda: accepted and accepted[0].lost and link.lost, DEADLINE)
    assert list(accepted[0].inbox) == sent and not accepted[0].silent


@pytest.mark.parametrize(
    ("data", "node_seconds", "how"),
    [(b"", 0.2, "it was silent for 0.2 s"), (b"GET /\n", 600, "it does not speak our protocol")],
)
def test_a_caller_that_is_no_agent_is_dropped(data, node_seconds, how):
    loop, _, address, accepted = listening(node_seconds)
    with socket.create_connection(address) as caller:
        caller.sendall(data)
        assert loop.until(lambda: accepted and accepted[0].lost, DEADLINE)
    assert (accepted[0].lost, accepted[0].silent) == (how, not data)


def batch_for(nodes):
    loop, sent = Loop(None), []
    start = Start(0, tuple(Node(str(n), "host", 3) for n in range(nodes)), "", 0, True, 0, 0, 0, (), None, False, ())
    return loop, PulseBatch(loop, start, 3, sent.append), sent


def test_a_node_sends_one_message_for_a_beat_and_does_not_wait_for_a_silent_worker():
    loop, batch, sent = batch_for(nodes=2)
    for rank, place in enumerate((None, "barrier", None)):
        batch.add(rank, m.Pulse(1, 5, 5, place), None)
    assert [[group.ranks for group in message.groups] for message in sent] == [[(0, 2), (1,)]]
    batch.add(1, m.Pulse(2, 6, 6), None)
    assert loop.until(lambda: len(sent) == 2, DEADLINE) and sent[1].groups[0].ranks == (1,)


def test_a_large_job_leaves_out_only_pulses_that_show_progress():
    _, batch, sent = batch_for(nodes=1024)
    pulses = [
        m.Pulse(1, 1, 1),
        m.Pulse(2, 2, 2),
        m.Pulse(3, 2, 2, stack="here"),
        m.Pulse(5, 3, 3, in_long_section=True),
    ]
    pulses += [m.Pulse(7, 4, 4), m.Pulse(9, 5, 5)]  # the first of these ends the long section
    for pulse in pulses:
        batch.add(0, pulse, None)
    batch.flush()
    assert [message.groups[0].pulse for message in sent] == pulses[1:-1]


def test_waiting_for_all_ranks_is_linear_and_sees_a_rank_that_falls_back():
    done, asked = set(), []
    everyone = Everyone(range(1000), lambda rank: asked.append(rank) or rank in done)
    for rank in range(1000):
        assert not everyone()
        done.add(rank)
    assert everyone() and len(asked) < 4000
    done.remove(3)
    assert not everyone()
