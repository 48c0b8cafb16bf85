"""etcd's requests for each recovery, with up to 256 agents that have no workers.

Each agent is a thread with the real membership code, and its own TCP links and etcd client. etcd does the counting.
"""

import re
import resource
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from common import HERE, verdict

from safelaunch.launcher.cluster import addresses, rules
from safelaunch.launcher.cluster.context import ClusterContext
from safelaunch.launcher.cluster.election import Election
from safelaunch.launcher.cluster.etcd_client import EtcdClient
from safelaunch.launcher.cluster.etcd_store import EtcdKeyValue
from safelaunch.launcher.cluster.membership import Membership
from safelaunch.launcher.cluster.network import Network
from safelaunch.launcher.cluster.settings import Settings
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.protocol.membership import Finish, Ledger, Node
from safelaunch.launcher.protocol.orders import Start
from safelaunch.launcher.storage.history import Beginning, History
from safelaunch.launcher.topic import Topic

sys.path.append(str(HERE.parent / "tests"))
from support.launching import free_port
from support.network import EtcdCluster

SIZES = (16, 64, 256)


class Agent:
    """As a node, it only remembers its ledger and which attempt it is in."""

    def __init__(self, number, size, endpoints, directory):
        self.ledger, self.to_leader = None, Topic()
        self.running, self.fail, self.group, self.status = None, False, None, None
        self.loop, self.history = Loop(None), History(directory)
        listener, settings = addresses.listen("127.0.0.1", 0), Settings(size - 2, size, last_call_seconds=60)
        node = Node(f"{number:08x}", f"host{number}", address="127.0.0.1", port=listener.getsockname()[1], secret="s")
        store = EtcdKeyValue(EtcdClient(endpoints, {}))
        election = Election(self.loop, store, f"jobs/{size}/leader", node.id, settings.node_seconds)
        context = ClusterContext(self.loop, settings, node, {}, election, "etcd", self)
        network = Network(self.loop, listener, settings.node_seconds)
        membership = Membership(context, network, self.lead)
        self.thread = threading.Thread(target=membership.run, daemon=True)
        self.thread.start()

    busy = False

    def found(self, launch):
        self.ledger = Ledger(launch, 0, "", -1)

    def adopt(self, ledger):
        self.ledger = ledger

    def end_attempt(self):
        self.running = None

    def obey(self, message, reply):
        self.running = message if isinstance(message, Start) else None

    def ignore(self, *arguments):
        pass

    warm_up = note = ignore

    def lead(self, group):
        while not self.loop.signals and group.open_attempt():
            roster, self.group = tuple(peer.node for peer in group.roster), group
            group.record_attempt(Beginning(group.ledger.launch, None))
            group.amend(begun=True, running=True, members=tuple(n.id for n in roster), heirs=rules.heirs(roster))
            group.tell_roster(Start(group.ledger.attempt, roster, "", 0, True, 0, 0, 0, (), None, False, ()))
            self.loop.until(lambda: self.fail or self.loop.signals or any(peer.lost for peer in group.roster))
            self.fail = False
            group.amend(running=False)
            group.tell_roster(Finish())
        return 143 if self.loop.signals else None

    def stop(self):
        self.loop.post(lambda: self.loop.request_stop(15))


def requests(etcd):
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{etcd.endpoints}/metrics").read()
    return sum(map(float, re.findall(r"^grpc_server_started_total\{.*\} (\S+)$", text.decode(), re.MULTILINE)))


def measure(etcd, size, directory):
    agents, found = [], {}

    def recovery(name, action):
        attempt, before, began = (
            max([-1, *(agent.running.attempt for agent in agents)]),
            requests(etcd),
            time.monotonic(),
        )
        action()
        while not all(
            (start := agent.running) and start.attempt > attempt and len(start.roster) == len(agents)
            for agent in agents
        ):
            assert time.monotonic() < began + 120, f"{name} did not end"
            time.sleep(0.05)
        found[name] = int(requests(etcd) - before), time.monotonic() - began

    def remove(leader):
        victim = next(agent for agent in agents if (agent.group is not None) == leader)
        agents.remove(victim)
        victim.stop()

    def fail():
        leader = next(agent for agent in agents if agent.group is not None)
        leader.loop.post(lambda: setattr(leader, "fail", True))

    recovery("launch", lambda: agents.extend(Agent(n, size, etcd.endpoints, directory) for n in range(size)))
    recovery("worker", fail)
    recovery("node", lambda: remove(leader=False))
    recovery("leader", lambda: remove(leader=True))
    for agent in sorted(agents, key=lambda agent: agent.group is not None):
        agent.stop()
    for agent in agents:
        agent.thread.join()
    return found


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as root, EtcdCluster(root, [(free_port(), free_port())]) as etcd:
        results = {size: measure(etcd, size, Path(tempfile.mkdtemp(dir=root))) for size in SIZES}
    for size, found in results.items():
        print(
            f"{size} agents: "
            + "; ".join(f"{name} {count} in {seconds:.2f} s" for name, (count, seconds) in found.items())
        )
    each = [results[size]["leader"][0] / size for size in SIZES]
    print(
        f"requests for each node when the leader goes: {[round(n, 1) for n in each]} "
        f"(linear {verdict(each[-1] <= 1.5 * each[0])})"
    )
