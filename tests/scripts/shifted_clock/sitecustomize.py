"""Sets both clocks of every Python process off by SHIFT seconds."""

import os
import time

_shift, _time, _monotonic = float(os.environ["SHIFT"]), time.time, time.monotonic
time.time = lambda: _time() + _shift
time.monotonic = lambda: _monotonic() + _shift + 1000
