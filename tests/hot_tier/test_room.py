import pytest

from ckptfs.catalog.hot import Saved
from ckptfs_lifecycle.hot_tier.room import Room, next_save, reason_to_wait, rest_of_save

GIB = 1 << 30


def saves(*pairs):
    return [Saved(100 - n, (run, ""), size) for n, (run, size) in enumerate(pairs)]


@pytest.mark.parametrize(
    ("recent", "expected"),
    [
        (saves(), 0),
        (saves((b"a", 5), (b"a", 5)), 5),
        (saves((b"a", 1), (b"a", 1), (b"a", 9)), 9),
        (saves((b"a", 5), (b"b", 3), (b"a", 5), (b"b", 3)), 8),
        (saves((b"a", 5), (b"b", 3), (b"c", 4)), 5),
    ],
)
def test_the_next_save_is_learnt_from_the_last(recent, expected):
    assert next_save(recent) == expected


def test_what_a_save_has_written_needs_no_room_again():
    assert [rest_of_save(10, written) for written in (0, 4, 10, 12, 30)] == [10, 6, 0, 0, 10]


def test_the_tighter_limit_counts():
    by_size, by_disk = Room(10 * GIB, 8 * GIB, 99 * GIB, 200 * GIB), Room(None, 8 * GIB, GIB, 200 * GIB)
    assert (by_size.short(2 * GIB), by_size.short(3 * GIB), by_size.capacity) == (0, GIB, 10 * GIB)
    assert by_disk.short(3 * GIB) == 2 * GIB + by_disk.reserve
    assert by_disk.capacity == 9 * GIB - by_disk.reserve


@pytest.mark.parametrize(
    ("used", "free", "uploading", "words"),
    [
        (9 * GIB, 99 * GIB, 9 * GIB, None),
        (10 * GIB, 99 * GIB, 9 * GIB, "hot_size"),
        (30 * GIB, 99 * GIB, 0, None),
        (30 * GIB, 99 * GIB, 1000, None),
        (5 * GIB, GIB, 5 * GIB, "no room for a save"),
        (5 * GIB, 0, 1000, "disk is full"),
        (5 * GIB, 0, 0, None),
    ],
)
def test_a_file_waits_only_for_uploads_that_would_help(used, free, uploading, words):
    reason = reason_to_wait(Room(10 * GIB, used, free, 200 * GIB), 4 * GIB, uploading)
    assert words in reason if words else reason is None
