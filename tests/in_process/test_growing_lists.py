"""State that only grows: the journal's appendix, and the lists that fill it."""

import pickle

from safelaunch.handlers.integrations.transformers.growing_lists import OPEN_ITEMS, GrowingLists, packed
from safelaunch.journal import Journal, Record


def record(step):
    return Record(0, step, step, 1, 0.0, b"", b"", pickle.dumps(step), b"[]", b"", b"").pack()


def test_each_record_has_the_appendix_as_it_was_at_its_commit():
    journal, first, second = Journal.create(), bytearray(b"one"), bytearray(b"anew")
    journal.follow(first)
    journal.append(record(1))
    first += b" two"
    journal.append(record(2))
    assert Record.unpack(journal.completed(record(2))) == journal.records()[-1]
    journal.follow(second)
    journal.append(record(3))
    second += b" and more" * 1000
    journal.append(record(4))

    found = [(pickle.loads(each.shared), each.appendix()) for each in journal.records()]
    assert found == [(1, b"one"), (2, b"one two"), (3, b"anew"), (4, second)]
    assert journal.room() >= len(journal.records()[-1].pack())
    journal.close()


def test_only_a_list_that_keeps_growing_is_sealed():
    lists, growing, fixed, sizes = GrowingLists(), [], [0] * 50, []
    for number in range(200):
        growing.append(float(number))
        assert len(growing) - lists.seal("growing", growing, packed) < 2 * OPEN_ITEMS
        assert lists.seal("fixed", fixed, packed) == 0
    for number in range(50):  # from here on it is a sliding window
        growing[:] = [*growing[1:], float(-number)]
        assert lists.seal("growing", growing, packed) == 0
        sizes.append(len(lists.data))
    assert len(set(sizes)) == 1
