"""One contract for both stores, and what is particular to etcd: failover, TLS, passwords and stock torchrun."""

import contextlib
import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launching import DEADLINE, RunningLauncher, free_port, launch, write_script
from support.network import EtcdCluster, need

from safelaunch.launcher.cluster.etcd_client import PASSWORD_VARIABLE, EtcdClient
from safelaunch.launcher.cluster.etcd_store import EtcdKeyValue
from safelaunch.launcher.cluster.keyvalue import StoreError, StoreRefusedError
from safelaunch.launcher.cluster.settings import Endpoint
from safelaunch.launcher.cluster.tcp_store import TcpKeyValue

LONG = 600


def ports(members):
    return [(free_port(), free_port()) for _ in range(members)]


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd"), ports(1)) as server:
        yield server


@pytest.fixture(params=["tcp", "etcd"])
def connect(request):
    if request.param == "etcd":
        endpoints, conf = request.getfixturevalue("etcd").endpoints, {"key_prefix": secrets.token_hex(4)}
        yield lambda: EtcdKeyValue(EtcdClient(endpoints, conf))
    else:
        server = TcpKeyValue(endpoint := Endpoint("127.0.0.1", free_port()), True)
        server.try_to_serve()
        yield lambda: TcpKeyValue(endpoint, False)
        server.close()


def test_compare_and_set(connect):
    ours, theirs = connect(), connect()
    assert ours.get("key") is None and not ours.renew("key")
    assert ours.compare_and_set("key", "other", "one", LONG) is None
    assert ours.compare_and_set("key", None, "öne", LONG) == "öne" == theirs.get("key")
    assert theirs.compare_and_set("key", None, "two", LONG) == "öne"
    assert ours.renew("key")
    assert theirs.compare_and_set("key", "öne", "two", LONG) == "two"
    assert ours.compare_and_set("key", "öne", None, 0) == "two"
    assert ours.compare_and_set("key", "two", None, 0) is None and theirs.get("key") is None


def test_one_of_many_wins_and_all_learn_which(connect):
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda n: connect().compare_and_set("key", None, str(n), LONG), range(8)))
    assert found == {connect().get("key")}


def test_a_wait_ends_with_a_change_or_with_its_time(connect):
    ours, theirs = connect(), connect()
    ours.wait("key", None, 0.1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ours.wait, "key", None, LONG)
        theirs.compare_and_set("key", None, "one", LONG)
        waiting.result(DEADLINE)


def test_a_value_lapses_unless_it_is_renewed(connect):
    ours, theirs = connect(), connect()
    for key in ("kept", "left"):
        ours.compare_and_set(key, None, "one", 2)
    deadline = time.monotonic() + DEADLINE
    while theirs.get("kept") == "one" == theirs.get("left") and time.monotonic() < deadline:
        assert ours.renew("kept")
        theirs.wait("left", "one", 0.3)
    assert (theirs.get("kept"), theirs.get("left")) == ("one", None)
    assert theirs.compare_and_set("left", None, "two", LONG) == "two" and not ours.renew("left")


def test_a_client_moves_on_to_a_member_that_answers(etcd):
    dead = f"127.0.0.1:{free_port()}"
    assert EtcdKeyValue(EtcdClient(f"{dead},{etcd.endpoints}", {})).get("key") is None
    with pytest.raises(StoreError, match="Connection refused"):
        EtcdKeyValue(EtcdClient(dead, {})).get("key")


def certificate(directory, name, authority=None, subject="/O=test"):
    need("openssl")
    files = directory / f"{name}.crt", directory / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"{subject}/OU={name}", "-out", files[0], "-keyout", files[1]]
    if authority is not None:
        command += ["-CA", authority[0], "-CAkey", authority[1], "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, check=True, capture_output=True)
    return tuple(map(str, files))


def test_tls_and_passwords(tmp_path, monkeypatch):
    authority, stranger = certificate(tmp_path, "authority"), certificate(tmp_path, "stranger")
    server, client = certificate(tmp_path, "server", authority), certificate(tmp_path, "client", authority)
    flags = [f"--cert-file={server[0]}", f"--key-file={server[1]}", f"--trusted-ca-file={authority[0]}"]
    tls = {"ca_cert": authority[0], "ssl_cert": client[0], "ssl_cert_key": client[1]}
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    (tmp_path / "wrong").write_text("hunter3")
    login = {**tls, "user": "root", "password_file": str(tmp_path / "password")}
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", stranger[0])
    with EtcdCluster(tmp_path, ports(1), scheme="https", flags=[*flags, "--client-cert-auth"]) as etcd:
        admin = EtcdClient(etcd.endpoints, tls)
        admin.post("auth/user/add", {"name": "root", "password": "hunter2"})
        admin.post("auth/role/add", {"name": "root"})
        admin.post("auth/user/grant", {"user": "root", "role": "root"})
        admin.post("auth/enable", {})
        for conf, said in [
            ({**login, "ca_cert": stranger[0]}, "its certificate is not one that ca_cert vouches for"),
            ({**login, "password_file": str(tmp_path / "wrong")}, "the user or the password is wrong"),
            (tls, "it wants a login"),
        ]:
            with pytest.raises(StoreRefusedError, match=said):
                EtcdKeyValue(EtcdClient(etcd.endpoints, conf)).get("key")

        store = EtcdKeyValue(EtcdClient(etcd.endpoints, login))
        assert store.compare_and_set("key", None, "one", LONG) == "one"
        etcd.kill()
        etcd.start()  # which forgets every token
        assert store.get("key") == "one" and store.renew("key")

        script = write_script(tmp_path, "import os; print(os.environ)")
        arguments = ["--rdzv-backend=etcd3", f"--rdzv-endpoint={etcd.endpoints}", "--local-addr=127.0.0.1"]
        conf = ",".join(f"{key}={value}" for key, value in {**tls, "user": "root"}.items())
        results = [
            launch(tmp_path, *arguments, f"--rdzv-conf={conf}", script, env={PASSWORD_VARIABLE: password})
            for password in ("hunter2", "hunter3")
        ]
    assert "MASTER_ADDR" in results[0].succeeded().stdout
    assert results[1].status == 2 and "the user or the password is wrong" in results[1].stderr
    written = [path.read_text() for path in tmp_path.glob("safelaunch-runs/**/*") if path.is_file()]
    assert "hunter" not in "".join([*map(repr, results), *written])


@pytest.mark.parametrize("backend", ["etcd3", "c10d"])
def test_an_endpoint_that_does_not_answer(tmp_path, backend):
    endpoint = f"127.0.0.1:{free_port()}"
    flags = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    result = launch(tmp_path, *flags, "--rdzv-conf=read_timeout=1,is_host=0", write_script(tmp_path, ""))
    assert result.status == 2 and f"at {endpoint}: Connection refused; gave up after 1 s" in result.stderr


@pytest.mark.nodes
def test_stock_torchrun_uses_the_backend_and_can_use_an_id_again(tmp_path, etcd):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        print("total", total.item())
        dist.destroy_process_group()
        """,
    )
    flags = ["--nnodes=2", "--rdzv-backend=etcd3", f"--rdzv-endpoint={etcd.endpoints}", "--rdzv-id=stock"]
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            arguments = [*flags, "--local-addr=127.0.0.1", script]
            jobs = [stack.enter_context(RunningLauncher(tmp_path, arguments, "torchrun")) for _ in range(2)]
            assert [job.wait().succeeded().stdout for job in jobs] == ["total 3\n"] * 2
