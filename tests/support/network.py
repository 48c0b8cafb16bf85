"""Hosts in network namespaces of our own, joined by a bridge, and real etcd servers. It needs no privilege."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DEADLINE = 120
_ASK = """
import sys, urllib.request as r
print(r.build_opener(r.ProxyHandler({})).open(sys.argv[1], b"{}", 5).read().decode())
"""


def need(*programs):
    """.ci/run installs them, so there a missing one is a failure."""
    if missing := [name for name in programs if shutil.which(name) is None]:
        (pytest.fail if os.environ.get("SAFELAUNCH_NO_SKIP") else pytest.skip)(f"{', '.join(missing)} is not installed")


def follow(path, wanted, skip=0, seconds=DEADLINE):
    """The first line of a growing file for which `wanted` holds."""
    Path(path).touch()
    with subprocess.Popen(
        ["timeout", str(seconds), "tail", f"-n+{skip + 1}", "-f", path], stdout=subprocess.PIPE
    ) as tail:
        found = next((line for line in map(bytes.decode, tail.stdout) if wanted(line)), None)
        tail.terminate()
    return found


class Host:
    def __init__(self, name, address, command):
        self.name, self.address = name, address
        # It ends when its input closes, so no namespace outlives the tests.
        self.keeper = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
        assert self.keeper.stdout.readline(), "cannot make a namespace"
        self.prefix = [
            "nsenter",
            "-t",
            str(self.keeper.pid),
            "-U",
            "-n",
            "-u",
            "-m",
            "--preserve-credentials",
            "--wd=.",
        ]

    def run(self, script):
        return subprocess.run([*self.prefix, "sh", "-ec", script], check=True, stdout=-1, text=True).stdout


class VirtualNetwork:
    def __init__(self, directory, ipv6=False):
        need("ip", "unshare", "nsenter")
        self.directory, self.ipv6, self.hosts = Path(directory), ipv6, {}
        self.directory.mkdir(parents=True, exist_ok=True)
        self.names = self.directory / "hosts"
        self.names.write_text("127.0.0.1 localhost\n::1 localhost\n")
        self.switch = Host("switch", self._address(1), ["unshare", "-rnum"])
        self.switch.run(
            f"ip link set lo up; ip link add hub address 02:00:00:00:00:01 type bridge; "
            f"ip link set hub up; {self._assign(self.switch, 'hub')}; "
            f"mount --bind {self.names} /etc/hosts; mount --bind /dev/null /etc/resolv.conf"
        )

    def _address(self, number):
        return f"fd00:77::{number}" if self.ipv6 else f"10.77.0.{number}"

    def _assign(self, host, device):
        return f"ip addr add {host.address}/{'64' if self.ipv6 else '24'} dev {device}" + " nodad" * self.ipv6

    def host(self, name):
        if name not in self.hosts:
            number = len(self.hosts) + 10
            host = self.hosts[name] = Host(name, self._address(number), [*self.switch.prefix, "unshare", "-num"])
            self.switch.run(
                f"ip link add to-{name} type veth peer name eth0 netns {host.keeper.pid}; "
                f"ip link set to-{name} master hub up"
            )
            host.run(
                f"hostname {name}; ip link set lo up; ip link set eth0 addrgenmode none; "
                f"ip link set eth0 up; {self._assign(host, 'eth0')}"
            )
        return self.hosts[name]

    def publish(self, alias, name):
        """In place, since the hosts have this very file mounted."""
        lines = [line for line in self.names.read_text().splitlines() if line.split()[1] != alias]
        self.names.write_text("\n".join([*lines, f"{self.host(name).address} {alias}"]) + "\n")

    def cut(self, name):
        """The host keeps its carrier, and its packets go nowhere."""
        self.switch.run(f"ip link set to-{name} nomaster")

    def heal(self, name):
        self.switch.run(f"ip link set to-{name} master hub")

    def block(self, name, port):
        """As a firewall that drops packets: nothing gets out from this port of the host."""
        self.host(name).run(f"ip rule add ipproto tcp sport {port} blackhole")

    def unblock(self, name, port):
        self.host(name).run(f"ip rule del ipproto tcp sport {port} blackhole")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for host in (*self.hosts.values(), self.switch):
            host.keeper.communicate()


class EtcdCluster:
    """On `host`, or on loopback. `ports` has a client port and a peer port for each member."""

    def __init__(self, directory, ports, host=None, scheme="http", flags=()):
        need("etcd")
        self._directory, self._ports, self._flags, self._scheme = Path(directory), ports, flags, scheme
        self._prefix, address = (host.prefix, host.address) if host else ([], "127.0.0.1")
        self.addresses = [f"[{address}]:{port}" if ":" in address else f"{address}:{port}" for port, _ in ports]
        self.endpoints = ",".join(self.addresses)
        self._members = {}
        self.start()

    def start(self):
        peers = [f"http://127.0.0.1:{port}" for _, port in self._ports]
        logs = {}
        for number in set(range(len(peers))) - self._members.keys():
            client, data = f"{self._scheme}://{self.addresses[number]}", self._directory / f"etcd-{number}"
            flags = {
                "name": number,
                "data-dir": data,
                "listen-client-urls": client,
                "advertise-client-urls": client,
                "listen-peer-urls": peers[number],
                "initial-advertise-peer-urls": peers[number],
                "initial-cluster": ",".join(f"{n}={peer}" for n, peer in enumerate(peers)),
            }
            command = [*self._prefix, "etcd", *(f"--{name}={value}" for name, value in flags.items()), *self._flags]
            logs[number] = data.with_suffix(".log")
            with open(logs[number], "w") as log:
                self._members[number] = subprocess.Popen(command, stdout=log, stderr=log)
        for log in logs.values():
            assert follow(log, lambda line: "serving" in line and "client" in line), log.read_text()

    def leader(self):
        for number in self._members:
            url = f"http://{self.addresses[number]}/v3/maintenance/status"
            status = json.loads(subprocess.check_output([*self._prefix, sys.executable, "-c", _ASK, url]))
            if status["header"]["member_id"] == status.get("leader"):
                return number
        raise AssertionError("etcd has no leader")

    def kill(self, *numbers):
        for number in numbers or list(self._members):
            with contextlib.suppress(ProcessLookupError):
                self._members[number].kill()
            self._members.pop(number).wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
