"""The command that starts one of our modules in a new interpreter."""

from __future__ import annotations

from .messages import Program

# `-m` would put the working directory on the path, where a checkout or a user's file can shadow us.
_SAFE_PATH = "import sys; getattr(sys.flags, 'safe_path', 0) or sys.path.pop(0); "
_START = _SAFE_PATH + "__import__('safelaunch.handlers.startup.{module}', fromlist=['main']).main()"
AGENT_COMMAND = _SAFE_PATH + "from safelaunch.launcher.cli import main; main()"
EXEC_JOB_COMMAND = _SAFE_PATH + "from safelaunch.launcher.wrapping.job import main; main()"


def python_command(python: str, module: str, first: str, program: Program) -> tuple[str, ...]:
    """The user's command line comes last, so that `ps` shows it."""
    return (python, "-u", "-c", _START.format(module=module), first, program.target, *program.arguments)
