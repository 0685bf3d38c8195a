import queue
import threading

from ckptfs.errors import Unreachable
from ckptfs.linux.supervisor import UNTIL_WOKEN, Supervisor


def test_a_failing_step_is_retried_and_a_repeated_error_is_logged_once(caplog):
    outcomes, calls, ended = iter(["away", "away", "full", 0, "full", None]), [], threading.Event()

    def step():
        if isinstance(outcome := next(outcomes), str):
            raise Unreachable(outcome)
        if outcome is None:
            ended.set()
        return outcome

    loops = Supervisor(
        "test",
        retry_seconds=0,
        on_error=lambda error: calls.append(str(error)),
        on_recovery=lambda: calls.append("recovered"),
    )
    loops.repeat(step)
    assert ended.wait(60)
    loops.stop()
    assert calls == ["away", "away", "full", "recovered", "full"]
    assert caplog.messages == ["away", "full", "full"]


def test_without_retries_an_error_kills_the_thread(monkeypatch):
    deaths = queue.Queue()
    monkeypatch.setattr(threading, "excepthook", deaths.put)
    Supervisor("test").repeat(lambda: 1 / 0)
    assert deaths.get(timeout=60).exc_type is ZeroDivisionError


def test_wake_ends_a_pause_and_stop_runs_only_the_final_rounds():
    rounds, loops = queue.Queue(), Supervisor("test")
    loops.repeat(lambda: rounds.put("plain") or UNTIL_WOKEN, delay=UNTIL_WOKEN)
    loops.repeat(lambda: rounds.put("final") or UNTIL_WOKEN, delay=UNTIL_WOKEN, final_round=True)
    loops.wake()
    assert {rounds.get(timeout=60), rounds.get(timeout=60)} == {"plain", "final"}
    loops.stop()
    assert list(rounds.queue) == ["final"]
