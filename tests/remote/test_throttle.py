import threading

import pytest

from ckptfs.errors import Cancelled
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.remote.throttle import Pace


def test_transfers_queue_at_the_rate_and_idle_time_earns_no_burst():
    pace = Pace(1e6)
    assert [pace.book(2_000_000, now) for now in (0, 0, 1, 100, 100)] == [0, 2, 3, 0, 2]


def test_the_limit_is_for_the_process_and_a_cancelled_transfer_gives_its_turn_back(tmp_path):
    def put(size, seconds):
        cancel = threading.Event()
        (timer := threading.Timer(seconds, cancel.set)).start()
        try:
            open_remote(RemoteSpec(str(tmp_path), bandwidth=20_000), cancel=cancel).put("k", bytes(size))
        finally:
            timer.cancel()

    put(40_000, 30)
    with pytest.raises(Cancelled):
        put(10_000_000, 0.05)
    put(40_000, 30)


def test_a_pack_waits_its_turn_but_a_lease_and_a_read_do_not(tmp_path):
    cancel = threading.Event()
    remote = open_remote(RemoteSpec(str(tmp_path), bandwidth=10), cancel=cancel)
    remote.put("packs/1", bytes(100_000))
    remote.put("lease", b"mine")
    assert remote.get("packs/1") == bytes(100_000)
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(Cancelled):
        remote.put("packs/2", bytes(100_000))
    assert not (tmp_path / "packs/2").exists()
