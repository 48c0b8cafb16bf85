"""Each mistake gets one clear message and status 2, and changes nothing."""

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
