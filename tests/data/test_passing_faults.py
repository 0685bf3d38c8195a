"""Faults that must cost no checkpoint, and stop no upload."""

import errno
import os

import pytest
from support.dataplane import Node, directory, drift, noise, safetensors, weights

from ckptfs.errors import Damaged
from ckptfs.remote import Denied


@pytest.fixture
def bare(tmp_path):
    node = Node(tmp_path / "store", directory(tmp_path / "remote"))
    yield node
    node.close()


def test_one_read_error_is_not_a_lost_file(bare, monkeypatch):
    source = bare.add(noise(100_000))

    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patched:
        patched.setattr(os, "pread", failing)
        (error,) = bare.packer().pack([source]).values()
    assert not isinstance(error, Damaged)
    assert bare.packer().pack([source]) == {} and bare.restore(source) == noise(100_000)


def test_a_keyframe_that_may_not_be_read_is_done_without(bare):
    def deny(verb, key):
        if verb == "get":
            raise Denied("It is archived.")

    bare.evict(*bare.save(safetensors(w=weights(1))))
    bare.remote.before = deny
    (second,) = bare.save(safetensors(w=drift(weights(1), 1)))
    assert len(bare.chain(second)) == 1


@pytest.mark.parametrize("later", [weights(1), drift(weights(1), 1)], ids=["dedup", "delta"])
def test_a_new_save_does_not_rest_on_a_pack_that_has_vanished(bare, later):
    bare.save(safetensors(w=weights(1)))
    for pack in list(bare.remote.list("packs/")):
        bare.remote.delete(pack.key)
    (second,) = bare.save(safetensors(w=later))
    assert bare.restore(second) == safetensors(w=later)
