"""Which checkpoint hooks of a Lightning script may be called at each step."""

from types import SimpleNamespace

import torch

from safelaunch.handlers.integrations.lightning.hook_effects import names_used, only_fills_checkpoint
from safelaunch.handlers.integrations.lightning.hooked_attributes import HookedAttributes

CALLS = []


class Fills:
    def on_save_checkpoint(self, checkpoint):
        """It edits the checkpoint, through another name too."""
        weights = checkpoint["state_dict"]
        for key in [key for key in weights if key.startswith("frozen")]:
            del weights[key]
        checkpoint.update(ema=self.ema.state_dict(), extra=self.extra(), rng=torch.get_rng_state())

    def extra(self):
        return {"seen": list(self.seen)}


class Counts(Fills):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        self.saves += 1


class FillsAfterItsBaseHasCounted(Counts):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)


class HelperClears(Fills):
    def extra(self):
        self.seen.clear()


class ThroughAnAlias:
    def on_save_checkpoint(self, checkpoint):
        seen = self.seen
        checkpoint["last"] = seen.pop()


class Writes:
    def on_save_checkpoint(self, checkpoint):
        torch.save(self.ema, "ema.pt")

    def on_load_checkpoint(self, checkpoint):
        self.ema.load_state_dict(checkpoint["ema"])
        CALLS.append(torch.zeros(1))


class Rounds:
    def on_save_checkpoint(self, checkpoint):
        checkpoint["half"] = self.net.half().state_dict()


class Draws:
    def on_save_checkpoint(self, checkpoint):
        checkpoint["sample"] = torch.rand(1)


def test_only_a_hook_that_cannot_be_noticed_is_called():
    kinds = Fills, Counts, FillsAfterItsBaseHasCounted, HelperClears, ThroughAnAlias, Writes, Rounds, Draws
    assert [kind for kind in kinds if only_fills_checkpoint(kind(), "on_save_checkpoint")] == [Fills]


def test_what_a_hook_names_is_found_through_its_helpers():
    assert {"ema", "seen", "saves"} <= names_used(Counts(), "on_save_checkpoint")[0]
    assert names_used(Writes(), "on_load_checkpoint")[1] == {"CALLS"}


def test_an_attribute_is_restored_in_place_or_replaced_if_it_had_another_type():
    model = SimpleNamespace(best=None, seen=(seen := [0]))
    attributes = HookedAttributes(SimpleNamespace(lightning_module=model, datamodule=None), [])
    attributes.load_state_dict({("model", "best"): [1], ("model", "seen"): [2]})
    assert (model.best, seen) == ([1], [2])
