"""The command line: torchrun's flags, and ours."""

from .config import is_alone, launch_config
from .flags import make_parser, split
from .reading import Options, parse, python
from .values import duration, interval, positive

__all__ = [
    "Options",
    "duration",
    "interval",
    "is_alone",
    "launch_config",
    "make_parser",
    "parse",
    "positive",
    "python",
    "split",
]
