from safelaunch.handlers.failure import capture
from safelaunch.handlers.integrations.framework_guard import FrameworkGuard
from safelaunch.handlers.resume import lineage
from safelaunch.handlers.slots.base import StatefulSlot


class Losses(StatefulSlot):
    def state(self):
        return self.target.losses

    def apply(self, state):
        self.target.losses = state


def protected(train):
    def protected_train(coach, *arguments):
        agent, objects = capture.attach().protection, {"model": coach.model, "optimizer": coach.optimizer}
        guard = FrameworkGuard(agent, lineage.begin(agent, None, objects), objects, [Losses("coach", coach)])
        step = coach.step

        def committing(batch):
            guard.see(batch)
            step(batch)
            guard.commit_as(len(coach.losses), goes_on=True)

        coach.step = committing
        train(coach, *arguments)

    return protected_train
