import contextlib
import random

import pytest
import tensorstore
import zstandard

from ckptfs.formats import ocdbt
from ckptfs.formats.base import Source, Unreadable


def database(path, **config):
    """Write each value to a file of its own, under a tree of several levels."""
    config |= {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 10}
    store = tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{path}/", "config": config}
    ).result()
    values = [random.Random(number).randbytes(50) for number in range(30)]
    for number, value in enumerate(values):
        store[f"key/{number}"] = value
    store["inline"] = b"x"
    return {str(one.relative_to(path)): one.read_bytes() for one in path.rglob("*") if one.is_file()}, values


def needed(files):
    def open_file(name):
        data = files.get(name, b"")
        return Source(lambda offset, length: data[offset : offset + length], len(data))

    return ocdbt.needed_sizes(open_file)


@pytest.mark.parametrize("compression", [None, {"id": "zstd"}])
def test_finds_the_file_of_every_value(tmp_path, compression):
    files, values = database(tmp_path, compression=compression)
    assert {files[name][:size] for name, size in needed(files).items()} == set(values)


def test_fuzz(tmp_path):
    files, _ = database(tmp_path, compression=None)
    rng, outcomes = random.Random(0), set()
    for _ in range(1000):
        name = rng.choice([ocdbt.MANIFEST, rng.choice(sorted(files))])
        data = bytearray(files[name])
        data[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(Unreadable):
            outcomes.add(len(needed(files | {name: bytes(data)})))
    assert 30 in outcomes


def test_a_manifest_that_expands_hugely_is_refused():
    body = b"\0\1" + zstandard.compress(b"\xff" * (80 << 20)) + bytes(4)
    with pytest.raises(Unreadable):
        needed({ocdbt.MANIFEST: bytes.fromhex("0cdb3a2a") + (12 + len(body)).to_bytes(8, "little") + body})
