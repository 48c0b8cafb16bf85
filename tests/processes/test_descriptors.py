"""A script that closes the descriptors that it inherited, as a daemon does."""

import pytest
from support.launching import launch, write_script

CLOSES = """
import contextlib, ctypes, os, signal
def close_all():
    {how}
    return [open(f"own-{{number}}", "ab") for number in range(20)]
"""
WAYS = {
    "closerange": "os.closerange(3, 2**20)",
    "one by one": """for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            int(name) > 2 and os.close(int(name))""",
    "native": "[ctypes.CDLL(None).close(number) for number in range(3, 1024)]",
}


def own_files(directory):
    return {path.read_bytes() for path in directory.glob("own-*")}


@pytest.mark.parametrize("way", ["closerange", pytest.param("one by one", marks=pytest.mark.slow)])
def test_it_is_still_protected_and_its_failures_are_shown(tmp_path, way):
    body = """
files = close_all()
assert files[0].fileno() == 3
from safelaunch.handlers import protect
state = {"seen": []}
guard = protect(state=state)
files += close_all()
for step in range(guard.step, 6):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if (attempt, step) == ("0", 2):
        raise KeyError("real")
    if (attempt, step) == ("1", 4):
        os.kill(os.getpid(), signal.SIGABRT)
    state["seen"].append("x" * 10**step)  # each commit outgrows the journal's memory
    guard.commit()
print([len(text) for text in state["seen"]])
"""
    result = launch(tmp_path, "--run-dir=run", write_script(tmp_path, CLOSES.format(how=WAYS[way]) + body)).succeeded()
    assert result.stdout == f"{[10**step for step in range(6)]}\n"
    assert "KeyError: 'real'" in result.stderr and "resumed at step 2" in result.stderr
    assert " in <module>" in result.report(1)["root_cause"]["traceback"]
    assert own_files(tmp_path) == {b""}


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("raise KeyError('real')", 1, "KeyError: 'real'"),
        pytest.param("print('done', file=sys.stderr)", 0, "done", marks=pytest.mark.slow),
        pytest.param(
            "from safelaunch.handlers import protect; protect()", 1, "nothing can be protected", marks=pytest.mark.slow
        ),
    ],
)
def test_native_code_closes_them_and_the_script_reuses_the_numbers(tmp_path, ending, status, said):
    body = f"""
import sys
files = close_all()
for number in range(100, 1024):
    os.dup2(files[0].fileno(), number)
{ending}
"""
    result = launch(tmp_path, write_script(tmp_path, CLOSES.format(how=WAYS["native"]) + body))
    assert result.status == status and said in result.stderr, result
    assert own_files(tmp_path) == {b""}
