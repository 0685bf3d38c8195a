import re

import pytest

from ckptfs.catalog.transaction import Transaction
from sweeps.stress import TROUBLES, Lost, Stress


@pytest.fixture
def stress(new_node, tmp_path, proxy):
    with Stress(tmp_path, proxy, seed=3) as running:
        yield running


def test_nothing_is_lost(stress):
    for trouble in [*TROUBLES] * 2:
        stress.round(trouble)
    assert stress.finish()[1] == 0
    assert stress.counts["repacks"] and stress.counts["checkpoints restored"]


@pytest.mark.slow
def test_the_stress_catches_a_gc_that_forgets_bases(stress, monkeypatch):
    rows, about_bases = Transaction.rows, re.compile(r"d\.base = chunks\.hash|c\.base IS NOT NULL")
    monkeypatch.setattr(
        Transaction, "rows", lambda tx, sql, *args: rows(tx, about_bases.sub("FALSE", sql), *args)
    )
    with pytest.raises(Lost):
        for _ in range(30):
            stress.round("none")
