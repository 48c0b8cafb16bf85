"""Following DeepSpeed's Adam kernel, against a stand-in that rounds as it does. The real one is slow to compile."""

import numpy as np
import pytest

from safelaunch.handlers.integrations.deepspeed.kernel_adapter import RunningPowers


class Kernel:
    def __init__(self):
        self.step, self.betas, self.powers = 0, np.float32([0.9, 0.999]), np.float32([1, 1])

    def __call__(self, step, betas):
        betas = np.float32(betas)
        if (betas != self.betas).any() or step - self.step not in (0, 1):
            self.powers = np.float32(np.float64(betas) ** step)
        elif step != self.step:
            self.powers = self.powers * betas
        self.step, self.betas = step, betas
        return self.powers.tolist()


USUAL = (0.9, 0.999)
CALLS = {
    "two groups": [(step, USUAL) for step in range(1, 30) for _ in range(2)],
    "after a loaded checkpoint": [(step, USUAL) for step in (*range(50, 70), *range(55, 70))],
    "scheduled betas": [(step, (max(0.85, 0.95 - step / 100), 0.999)) for step in range(1, 40)],
    "betas that differ only as doubles": [(step, (0.9 + step * 1e-12, 0.999)) for step in range(1, 30)],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_kernel_goes_on_as_the_old_one_would_have(name):
    calls, old, followed = CALLS[name], Kernel(), RunningPowers(None)
    wanted, unaided = [old(*call) for call in calls], []
    for done, (step, betas) in enumerate(calls[:-1], 1):
        followed.note(step, *betas)
        RunningPowers(new := Kernel()).repeat(followed.run)
        assert [new(*call) for call in calls[done:]] == wanted[done:]
        unaided.append(Kernel()(*calls[done]))
    assert unaided != wanted[1:]
