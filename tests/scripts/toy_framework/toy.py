"""A made-up framework that knows nothing of safelaunch."""

import torch


class Boxed:
    def __init__(self, inner):
        self.inner = inner


class Coach:
    def __init__(self, model):
        self.model, self.optimizer = Boxed(model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        self.losses = []

    def train(self, steps, before_step):
        while len(self.losses) < steps:
            before_step(len(self.losses))
            self.step(torch.randn(2, 1))

    def step(self, batch):
        (loss := self.model.inner(batch).square().sum()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
