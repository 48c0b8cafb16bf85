"""A framework that the core has never heard of is protected, resumed and exported, through the interface alone."""

import json
from pathlib import Path

from support.launching import launch, write_script

WITH_TOY = {"PYTHONPATH": str(Path(__file__).parents[1] / "scripts" / "toy_framework")}
SCRIPT = """
    import json, os, torch, toy

    def before_step(step):
        print("step", step)
        if step == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError("planted")

    def new_coach():
        torch.manual_seed(0)
        return toy.Coach(torch.nn.Linear(1, 1))

    plain = new_coach()
    for _ in range(5):
        plain.step(torch.randn(2, 1))
    json.dump(plain.losses, open("expected.json", "w"))
    new_coach().train(5, before_step)
"""


def test_a_made_up_framework(tmp_path):
    result = launch(tmp_path, "--run-dir=run", write_script(tmp_path, SCRIPT), env=WITH_TOY).succeeded()
    assert result.stdout.splitlines() == [f"step {step}" for step in (0, 1, 2, 3, 3, 4)]
    assert "not exact" not in result.stderr
    launch(tmp_path, "export", "run", "losses.json", env=WITH_TOY).succeeded()
    assert json.loads((tmp_path / "losses.json").read_text()) == json.loads((tmp_path / "expected.json").read_text())
