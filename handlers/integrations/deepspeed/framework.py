"""DeepSpeed, as the rest of safelaunch sees it. It has no loop of its own, so it only supplies slots."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from safelaunch.frameworks import Framework, OwnSlots, Unwrapped

# `deepspeed.initialize` imports the second, and with it all of torch's compiler, which is most of a restart.
_FOR_AN_ENGINE = (f"{__package__}.claiming", "deepspeed.runtime.zero.muon.muon_optimizer")


class DeepSpeed(Framework):
    name = "deepspeed"
    packages = ("deepspeed",)
    tested_versions = "0.20"
    protected_by = ""
    when_off = "Do not protect DeepSpeed engines: a Trainer with one runs unprotected, and protect() refuses it."
    own_attributes = ("ds_id", "ds_grads_remaining", "ds_model_granularity", "applied_pre_backward_ref_cnt")

    def preloads(self) -> tuple[str, ...]:
        return _FOR_AN_ENGINE if "deepspeed" in sys.modules else ()

    def claim(self, objects: Mapping[str, Any]) -> OwnSlots:
        if "deepspeed" not in sys.modules:
            return OwnSlots()
        from .claiming import claim

        return claim(objects)

    def unwrap_loader(self, loader: Any) -> Unwrapped | None:
        if "deepspeed" not in sys.modules:
            return None
        from .engine_adapter import unwrap_loader

        return unwrap_loader(loader)


FRAMEWORK = DeepSpeed()
