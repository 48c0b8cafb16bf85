import json
import sys

from safelaunch.frameworks import Export, Framework
from safelaunch.handlers.startup.importhooks import when_imported


class Toy(Framework):
    name = "toy"
    packages = ("toy",)
    tested_versions = "1"
    protected_by = "train with a Coach"

    def install(self, nodes):
        def patch(toy):
            from .training import protected

            toy.Coach.train = protected(toy.Coach.train)

        when_imported("toy", patch)

    def unwrap(self, value):
        return value.inner if isinstance(value, getattr(sys.modules.get("toy"), "Boxed", ())) else value

    def export(self, saved):
        if "coach" not in saved.kinds:
            return None
        return Export(saved.host_state("coach"), lambda losses, path: path.write_text(json.dumps(losses)))


FRAMEWORK = Toy()
