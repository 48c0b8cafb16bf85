"""torchrun's flags parse as they do there, and ours follow its conventions."""

import os

from support.launching import SCRIPTS
from torch.distributed import run as torchrun

from safelaunch.launcher import options

DESCRIBE = SCRIPTS / "describe.py"


SHELL = ("--print-completion", "--print_completion")  # like --help, they print and exit


def test_every_torchrun_flag_parses_as_it_does_there():
    for action in torchrun.get_args_parser()._actions:
        for flag in set(action.option_strings) - {
            "-h",
            "--help",
            "-m",
            "--module",
            "--no-python",
            "--no_python",
            *SHELL,
        }:
            value = action.choices[0] if action.choices else "SIGUSR1" if "signals" in flag else "1"
            argv = [flag, *([] if action.nargs == 0 else [value]), str(DESCRIBE)]
            assert getattr(options.parse(argv).torchrun, action.dest) == getattr(torchrun.parse_args(argv), action.dest)


def test_our_flags_follow_the_same_conventions(monkeypatch):
    monkeypatch.setenv("PET_RUN_DIR", "~/a")
    monkeypatch.setenv("PET_RESCUE_TIMEOUT", "1.5m")
    parsed = options.parse(["--keep_checkpoints", "7", "--no_warm_start", str(DESCRIBE), "--run-dir", "b", "$$"])
    assert (parsed.run_dir, parsed.rescue_timeout) == (os.path.expanduser("~/a"), 90)
    assert (parsed.keep_checkpoints, parsed.warm_start, parsed.max_restarts) == (7, False, None)
    assert parsed.program.arguments == ("--run-dir", "b", "$$")
