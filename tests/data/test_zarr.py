"""Orbax's chunks, as TensorStore writes them."""

import itertools
import random
import shutil
import threading
import time

import numpy as np
import pytest
import tensorstore
import zstandard
from ml_dtypes import bfloat16
from support.dataplane import drift, flip, weights
from support.live import live
from support.mounts import eventually
from support.volumes import restored

from ckptfs.catalog.state import SYNC_WANTED
from ckptfs.data.write import neighbours
from ckptfs.data.write.sources import Source as Packed
from ckptfs.errors import Cancelled, Damaged
from ckptfs.formats import zarr
from ckptfs.formats.base import Source, Unreadable
from ckptfs.repository.codecs import decode_chunk
from ckptfs.repository.codecs.frames import FRAMES, FRAMES_DELTA
from ckptfs_accel import Codec, DecodeError

pytestmark = pytest.mark.slow(on="postgres")
DATABASE = "default/ocdbt.process_0"
W = weights(0, 700_000)


def write(directory, arrays, *, version=2, level=1, ocdbt=True, parts=1, **config):
    store = {"driver": "file", "path": f"{directory}/{DATABASE}/"}
    if ocdbt:
        store = {"driver": "ocdbt", "base": store, "config": {"max_inline_value_bytes": 1024, **config}}
    context, transaction = tensorstore.Context(), tensorstore.Transaction(atomic=ocdbt)
    for name, array in arrays.items():
        if version == 2:
            metadata = {"chunks": array.shape, "compressor": level and {"id": "zstd", "level": level}}
        else:
            inner = [
                {"name": "bytes"},
                *([{"name": "zstd", "configuration": {"level": level}}] if level else []),
            ]
            shard = {"chunk_shape": [len(array) // parts], "codecs": inner}
            metadata = {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.shape}},
                "codecs": [{"name": "sharding_indexed", "configuration": shard}],
            }
        spec = {
            "driver": {2: "zarr", 3: "zarr3"}[version],
            "kvstore": store,
            "path": name,
            "metadata": metadata,
        }
        opened = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape, context=context)
        opened.result().with_transaction(transaction).write(array).result()
    transaction.commit_sync()
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def imported(node, directory):
    """Pack a directory as `import` does. Return the bytes uploaded and the NaNs counted."""
    before, sources = sum(size for _, size in node.remote.puts), []
    for path in (path for path in directory.rglob("*") if path.is_file()):
        source = node.add(b"", path.stat().st_size)
        node.evict(source)
        sources.append(source._replace(hot=None, file=path, path=bytes(path.relative_to(directory.parent))))
    assert node.packer().pack(sources) == {}
    assert all(node.restore(source) == source.file.read_bytes() for source in sources)
    return sum(size for _, size in node.remote.puts) - before, sum(node.column(s, "nans") for s in sources)


def codecs(node):
    return {codec for (codec,) in node.sql("SELECT codec FROM chunks WHERE size > 20000")}


@pytest.mark.parametrize("level", [None, 1, 9])
@pytest.mark.parametrize(
    "options", [{}, {"version": 3, "parts": 4}, {"ocdbt": False}, {"version": 3, "ocdbt": False}], ids=str
)
def test_chunks_cost_what_their_tensors_would(node, tmp_path, options, level):
    spent = []
    for step in range(2):
        write(tmp_path / str(step), {"params.w": drift(W, step)}, level=level, **options)
        spent.append(imported(node, tmp_path / str(step))[0] / W.nbytes)
    assert spent[0] < 0.84 and spent[1] < 0.56
    assert codecs(node) == ({FRAMES, FRAMES_DELTA} if level else {Codec.PLANES, Codec.DELTA})
    assert node.sql("SELECT COUNT(*) FROM chunks WHERE serving = 1") == [(2,)]


def test_uncompressed_masters_are_paired_under_a_tree_of_several_levels(node, tmp_path):
    arrays = {
        f"{part}.{n}": weights(n, 20_000).astype(kind)
        for n in range(12)
        for part, kind in [("params", bfloat16), ("masters", "f4")]
    }
    write(tmp_path / "1", arrays, level=None, max_decoded_node_bytes=900)
    imported(node, tmp_path / "1")
    assert node.sql("SELECT COUNT(*) FROM chunks WHERE codec = ?", int(Codec.PAIR)) == [(12,)]


@pytest.mark.parametrize("level", [None, 1])
def test_nans_are_counted_wherever_a_chunk_is_kept(node, tmp_path, level):
    arrays = {"large": W.copy(), "small": weights(1, 2000), "inline": weights(2, 20), "loss": weights(3, 1)}
    for array in arrays.values():
        array[-1] = np.nan
    arrays |= {"diverged": np.full(50_000, np.nan, "f4"), "tokens": np.full(50_000, -1, "i4")}
    write(tmp_path / "1", arrays, level=level)
    assert imported(node, tmp_path / "1")[1] == 50_003


def test_saves_line_up_wherever_their_blocks_end(node, tmp_path):
    for step, block in enumerate([100_003, 77_777, 131_072]):
        write(tmp_path / str(step), {"w": W}, ocdbt=False)
        data, writer = drift(W, step).tobytes(), zstandard.ZstdCompressor(level=1).compressobj()
        with open(tmp_path / str(step) / DATABASE / "w/0", "wb") as file:
            for at in range(0, len(data), block):
                file.write(writer.compress(data[at : at + block]))
                file.write(writer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
            file.write(writer.flush())
        spent, nans = imported(node, tmp_path / str(step))
        assert spent < (0.58 if step else 0.84) * W.nbytes and not nans


def test_in_a_mount_a_data_file_waits_for_the_manifest_that_describes_it(tmp_path):
    def save(step, names):
        for name in names:
            (path := mount.dir / "run" / step / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[name])
        return path

    with live(tmp_path) as mount:
        files = write(tmp_path / "1", {"w": W})
        largest, manifest = max(files, key=lambda name: len(files[name])), f"{DATABASE}/manifest.ocdbt"
        version = mount.version(save("1.orbax-checkpoint-tmp", [largest]))
        source = Packed(version.id, version.hot, tmp_path, version.size, largest.encode())
        found, cancel = neighbours.Neighbours(mount.catalog.chunks), threading.Event()
        cancel.set()
        with pytest.raises(Cancelled):
            found.wait_for([source], cancel)
        time.sleep(1.5)  # It would have been uploaded by now.
        save("1.orbax-checkpoint-tmp", [*(files.keys() - {largest, manifest}), manifest])
        (mount.dir / "run/1.orbax-checkpoint-tmp").rename(mount.dir / "run/1")
        eventually(lambda: mount.catalog.versions[version.id].stored)
        mount.sync()
        hashes = [extent.hash for extent in mount.catalog.chunks.extents(version.id)]
        assert FRAMES in {chunk.codec for _, chunk in mount.catalog.chunks.locate(hashes).values()}
        assert restored(tmp_path / "remote", path=b"run/1") == files

        files = write(tmp_path / "2", {"w": drift(W, 2)})  # This one's manifest never comes.
        version = mount.version(save("2", [max(files, key=lambda name: len(files[name]))]))
        eventually(lambda: mount.catalog.versions[version.id].durable)

        version = mount.version(save("3", [max(files, key=lambda name: len(files[name]))]))
        source = source._replace(version=version.id, hot=version.hot)
        with mount.catalog.write() as tx:
            assert found.is_early(source)
            tx.set(SYNC_WANTED, tx.next_id())
            assert not found.is_early(source)


def test_a_frame_that_is_damaged_is_stored_as_it_is(node, tmp_path):
    files, rng = write(tmp_path / "good", {"w": W[:200_000]}), random.Random(0)
    name = max(files, key=lambda name: len(files[name]))
    for number, at in enumerate([0, 5, 9, 13, 20, 60, 100_000, 400_000]):
        data = bytearray(files[name])
        data[at : at + 4] = rng.randbytes(4)
        (shutil.copytree(tmp_path / "good", tmp_path / str(number)) / name).write_bytes(data)
        imported(node, tmp_path / str(number))
    (tmp_path / "good" / name).write_bytes(files[name][:300_000])
    imported(node, tmp_path / "good")


def test_damage_to_a_stored_run_is_noticed(node, tmp_path):
    for step in range(2):
        write(tmp_path / str(step), {"w": drift(W[:9000], step)})
        imported(node, tmp_path / str(step))
    ((hash,),) = node.sql("SELECT hash FROM chunks WHERE codec = ?", FRAMES_DELTA)
    place, rng = node.index.locate([hash])[hash], random.Random(0)
    chunk, refused = place.chunk, 0
    payload, base = (
        node.remote.get(place.pack, chunk.start, chunk.length),
        dict(node.reader.fetch([chunk.base])),
    )
    for _ in range(500):
        damaged = bytearray(payload[: rng.choice([5, 30, None, None, None])])
        damaged[rng.randrange(min(len(damaged), rng.choice([13, 200])))] = rng.randrange(256)
        try:
            assert len(decode_chunk(chunk, damaged, base[chunk.base])) == chunk.size
        except DecodeError:
            refused += 1
    assert refused > 300
    flip(node.remote, place)
    assert isinstance(dict(node.reader.fetch([hash]))[hash], Damaged)


def test_a_damaged_database_names_no_overlapping_tensors(tmp_path):
    arrays = {f"layer.{n}": weights(n, 400) for n in range(6)}
    files = write(tmp_path, arrays, level=None, compression=None, max_decoded_node_bytes=700)
    files, rng, counts = (
        {name.removeprefix(f"{DATABASE}/"): data for name, data in files.items()},
        random.Random(0),
        set(),
    )
    for _ in range(500):
        data = bytearray(files[name := rng.choice(sorted(files))])
        data[-1 - rng.randrange(min(len(data), 1500))] = rng.randrange(256)
        damaged = files | {name: bytes(data)}
        try:
            found = zarr.data_files(lambda name, damaged=damaged: Source.of(damaged.get(name, b"")))
        except Unreadable:
            continue
        counts.add(sum(len(file.tensors) for file in found.values()))
        for file in found.values():
            assert all(a.offset + a.size <= b.offset for a, b in itertools.pairwise(file.tensors))
    assert max(counts) == 6 and len(counts) > 1


def test_a_database_that_cannot_be_read_is_tried_once(node, tmp_path, monkeypatch):
    files = write(tmp_path / "save", {"w": W[:9000]})
    name, walks = max(files, key=lambda name: len(files[name])), []
    source = Packed(0, None, tmp_path / "save" / name, len(files[name]), name.encode())
    assert neighbours.Neighbours(node.index).contents(source).tensors

    def refuse(open_file):
        walks.append(open_file)
        raise Unreadable("it has too many keys")

    monkeypatch.setattr(zarr, "data_files", refuse)
    found = neighbours.Neighbours(node.index)
    assert (found.contents(source), found.contents(source), len(walks)) == (None, None, 1)
