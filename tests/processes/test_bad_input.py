"""Each mistake gets one clear message and status 2, and changes nothing."""

import socket

import pytest
from support.launching import RunningLauncher, launch, write_script


def test_a_run_directory_that_a_live_job_holds(tmp_path):
    script = write_script(tmp_path, "import signal; print('up'); signal.pause()")
    with RunningLauncher(tmp_path, ["--run-dir=run", script]) as holder:
        holder.await_output("up")
        second = launch(tmp_path, "--run-dir=run", script)
        assert second.status == 2
        assert f"is in use by another job (process {holder.process.pid} on " in second.stderr
        holder.process.kill()
        holder.wait()
    launch(tmp_path, "--run-dir=run", write_script(tmp_path, "")).succeeded()


def test_only_a_protected_script_needs_a_writable_working_directory(tmp_path):
    (tmp_path / "safelaunch-runs").write_text("in the way")
    env = {"TMPDIR": str(tmp_path)}
    plain = launch(tmp_path, write_script(tmp_path, "print('ran')"), env=env).succeeded()
    assert plain.stdout == "ran\n" and "warning: ./safelaunch-runs cannot be written" in plain.stderr
    protected = launch(tmp_path, write_script(tmp_path, "from safelaunch.handlers import protect; protect()"), env=env)
    assert protected.status == 2 and "name a folder with --run-dir" in protected.stderr
    assert (tmp_path / "safelaunch-runs").read_text() == "in the way"


@pytest.mark.slow
def test_a_port_that_is_taken_is_the_nodes_fault_once_the_run_is_used(tmp_path):
    script = write_script(tmp_path, "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, common = taken.getsockname()[1], ["--run-dir=run", "--local-addr=127.0.0.1", "--master-addr=127.0.0.1"]
        for status in (2, 75):
            for flag in ("metrics-port", "master-port"):
                result = launch(tmp_path, *common, f"--{flag}={port}", script)
                assert result.status == status and "Address already in use" in result.stderr
            launch(tmp_path, *common, script).succeeded()
        for flag in ("agent-port", "data-port", "master-port"):
            assert launch(tmp_path, *common, "--run-dir=new", "--nnodes=2", f"--{flag}={port}", script).status == 75
