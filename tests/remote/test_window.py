"""The window, on a simulated link with its own clock; and hedges, on a real server."""

import heapq
import itertools
import threading

import pytest
from support.proxy import Gate

from ckptfs.errors import Unreachable
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.remote.window import FIRST, Window

SIZE = 8 << 20


def limits_on(link, wanted=999):
    """Keep a window full on a link of this many bytes a second, and 90 MB/s a connection."""
    now, flying, order, limits = 0.0, [], itertools.count(), []
    window = Window(lambda: now)
    window.most = 256
    for _ in range(5000):
        count = min(wanted, window.limit)
        while len(flying) < count:
            (request := window.request(SIZE)).__enter__()
            heapq.heappush(flying, (now + 0.05 + SIZE / min(90e6, link / count), next(order), request))
        now, _, request = heapq.heappop(flying)
        request.__exit__(None, None, None)
        limits.append(window.limit)
    return sorted(limits)


@pytest.mark.parametrize(("link", "usual"), [(25e9, 256), (6e9, 128), (1e9, FIRST), (1e6, 4)])
def test_the_window_grows_only_while_the_rate_does(link, usual):
    assert limits_on(link)[2500] == usual


def test_a_window_that_is_not_used_does_not_grow():
    assert limits_on(25e9, wanted=8)[-1] == FIRST


def test_an_outage_halves_the_window_once_for_all_that_were_in_flight():
    window = Window()
    with pytest.raises(Unreachable), window.request(SIZE), window.request(SIZE):
        raise Unreachable("down")
    assert window.limit == FIRST // 2


def test_a_slow_item_holds_up_no_others():
    last = threading.Event()

    def work(number):
        return (last.wait(30) if number == 0 else number < 99 or last.set() is None) and number

    assert list(Window().map(work, range(100), 3)) == list(range(100)) and last.is_set()


def test_a_request_that_hangs_is_overtaken_by_a_second(proxy):
    remote = open_remote(RemoteSpec(proxy.url), retry_timeout=60)
    for number in range(12):
        remote.put(f"packs/{number}", b"data")
        remote.get(f"packs/{number}", 0, 4)
    gates = [proxy.inject(Gate(), method=method, key="packs/late") for method in ("PUT", "GET")]
    remote.put("packs/late", b"late")
    assert remote.get("packs/late", 1, 3) == b"ate"
    assert all(gate.reached.is_set() for gate in gates)
    assert proxy.seen("GET", "packs/late")[0].status is None
