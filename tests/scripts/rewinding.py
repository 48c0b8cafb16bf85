"""Notes the batch of each step. `rewinds` has, for each attempt in turn, the call, the step and Rewind's `steps`."""

import torch
from planted import ATTEMPT, CONFIG, note
from torch.utils.data import DataLoader

from safelaunch.handlers import ResumableLoader, Rewind, protect

call, step, steps = next(iter(CONFIG.get("rewinds", [])[ATTEMPT:]), (None, None, None))
for name in CONFIG["calls"]:
    model, loader = torch.nn.Linear(1, 1), ResumableLoader(DataLoader(range(10)))
    guard = protect(name, model=model, loader=loader)
    while guard.step < CONFIG["steps"]:
        for batch in loader:
            if (name, guard.step) == (call, step):
                raise Rewind(steps)
            guard.commit()
            note(used=[guard.step, batch.item()])
            if guard.step == CONFIG["steps"]:
                break
