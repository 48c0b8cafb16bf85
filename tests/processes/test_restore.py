"""A restore is in place and total, and what cannot be restored is said at `protect`."""

import pytest
from support.launching import launch, write_script

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


GROWS = """
    import collections, os, torch
    from torch import nn
    from safelaunch.handlers import ResumableLoader, protect

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1))
    net.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
    net.register_buffer("table", torch.ones(40_000), persistent=False)
    model, scale = nn.parallel.DistributedDataParallel(net), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*net[2].parameters(), scale], 0.1)
    loader = ResumableLoader(torch.utils.data.DataLoader(torch.randn(8, 2), 2))
    window, losses = collections.deque(maxlen=3), []
    guard = protect(model=model, optimizer=optimizer, loader=loader, state={"window": window}, losses=losses)
    for epoch in range(loader.epoch, 2):
        model.train()
        if epoch == 1:
            optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.01})
        for batch in loader:
            if (guard.step, os.environ["RANK"], guard.resumed) == (6, os.environ["FAILS"], False):
                raise RuntimeError("planted")
            model.zero_grad()
            optimizer.zero_grad()
            (loss := (scale * model(batch) * net.table[0]).square().sum()).backward()
            optimizer.step()
            net.table += 1
            window.append(guard.step)
            losses.append(loss.item())
            net[1].train(loader.index < 1)
            guard.commit()
    if os.environ["RANK"] == "0":
        print(losses, window, scale.item(), net[0].bias.tolist(), len(optimizer.param_groups))
"""


@pytest.mark.slow
def test_a_job_whose_state_grows_resumes_exactly(tmp_path):
    script = write_script(tmp_path, GROWS)
    plain, failed = (launch(tmp_path, "--nproc-per-node=2", script, env={"FAILS": rank}).succeeded() for rank in "-1")
    assert "resumed at step 6" in failed.stderr and "not exact" not in failed.stderr
    assert failed.stdout == plain.stdout != ""
