"""Which device a worker gets."""

import pytest

from safelaunch.handlers.state.binding import own_device


@pytest.mark.parametrize(
    ("local_rank", "count", "current", "in_use", "device"),
    [
        (3, 8, 0, [], 3),
        (3, 1, 0, [], 0),
        (3, 2, 0, [], None),
        (3, 8, 5, [], 5),
        (3, 8, 0, [1], 1),
        (3, 8, 0, [1, 2], None),
    ],
)
def test_the_choice(local_rank, count, current, in_use, device):
    assert own_device(local_rank, count, current, in_use) == device
