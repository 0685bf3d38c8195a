"""Deltas, pairing and NaNs in files that are not one tensor after another under a known header."""

import io
import itertools
import random
import zipfile

import numpy as np
import pytest
import torch
from support.dataplane import MIB, bf16, drift, noise, safetensors, weights

from ckptfs.data.write.partners import is_one_save
from ckptfs.formats.chunker import ELEMENTS
from ckptfs.repository.codecs import decode_chunk
from ckptfs.repository.codecs.parts import PAIR_PART, ROUNDED_PART
from ckptfs_accel import Codec, DecodeError

pytestmark = pytest.mark.slow(on="postgres")
SIZES = (ELEMENTS + 70_000, 100, 30_000, 150_001, 30_000)
MODEL = [weights(seed, size) for seed, size in enumerate(SIZES)]
COPIES = {"bf16": bf16, "fp16": lambda tensor: tensor.astype("<f2")}


def cost(node, *calls):
    """Pack each list of files in a call of its own, and return the bytes that were uploaded."""
    before = sum(size for _, size in node.remote.puts)
    for contents in calls:
        for source, data in zip(node.save(*contents), contents, strict=True):
            assert node.restore(source) == data
    return sum(size for _, size in node.remote.puts) - before


def flat(tensors, align=1):
    return np.concatenate([np.pad(tensor, (0, -len(tensor) % align)) for tensor in tensors])


def model_file(tensors, copy):
    return safetensors(**{f"layer{n}": copy(tensor) for n, tensor in enumerate(tensors)})


OPTIMIZERS = {
    "by tensor": lambda model: [{f"master{n}": tensor for n, tensor in enumerate(model)}],
    "megatron": lambda model: [{"param": flat(model[::-1], 64)}],
    "zero2": lambda model: [{"partition": part} for part in np.array_split(flat(model), 3)],
    "zero3": lambda model: [
        {"partition": flat(np.array_split(t, 2)[rank] for t in model)} for rank in (0, 1)
    ],
}


@pytest.mark.parametrize("order", ["together", "copy first", "masters first"])
@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("layout", OPTIMIZERS)
def test_a_copy_costs_nothing_beside_its_masters(node, make_node, layout, copy, order):
    alone, moment = make_node(node.remote), weights(9, 50_000)
    for step in range(2):
        tensors = [drift(tensor, step) for tensor in MODEL]
        masters = [safetensors(moment=moment, **parts) for parts in OPTIMIZERS[layout](tensors)]
        model = [model_file(tensors, COPIES[copy])]
        calls = {
            "together": [masters + model],
            "copy first": [model, masters],
            "masters first": [masters, model],
        }
        # A copy's delta and its masters' low halves take about 0.7 bits more than the masters' own delta.
        assert cost(node, *calls[order]) < (1.05 if step else 1.04) * cost(alone, masters)
    assert node.sql("SELECT COUNT(*) FROM chunks") == node.sql("SELECT COUNT(*) FROM good_chunks")


def test_a_copy_that_has_moved_on_from_the_stored_masters_is_still_a_delta(node):
    copy = bf16(MODEL[3])
    cost(node, [safetensors(masters=MODEL[3])])
    for step in (1, 2):
        copy[step] ^= 1
        spent = cost(node, [safetensors(w=copy)])
    assert spent < 2000


def test_masters_are_stored_whole_when_the_copys_file_is_gone_or_changed(node):
    for step, spoil in enumerate([node.evict, lambda source: source.file.write_bytes(noise(source.size))]):
        tensors = [drift(tensor, step, 0.01) for tensor in MODEL]
        spoil(*node.save(model_file(tensors, bf16)))
        assert cost(node, [safetensors(param=flat(tensors[::-1]))]) > 0.8 * 4 * sum(SIZES)


def test_the_nans_of_a_paired_buffer_are_counted_and_survive_a_repair(node):
    tensors = [tensor.copy() for tensor in MODEL]
    tensors[0][5] = tensors[1][5] = tensors[3][-1] = np.nan
    _, source = node.save(model_file(tensors, bf16), safetensors(param=flat(tensors[::-1], 64)))
    assert node.column(source, "nans") == 3
    for extent in node.index.extents(source.version):
        node.index.mark_bad(extent.hash)
    assert node.packer().pack([source]) == {}
    assert node.column(node.save(source.file.read_bytes())[0], "nans") == 3


@pytest.mark.parametrize(
    ("path", "other", "related"),
    [
        (b"r/checkpoint-5/model.safetensors", b"r/checkpoint-5/global_step5/rank_1.pt", True),
        (b"r/5/model/__0_0.distcp", b"r/5/optim/__0_0.distcp", True),
        (b"r/iter_5/mp_rank_00_000/model.pt", b"r/iter_5/mp_rank_00_000/optim.pt", True),
        (b"r/checkpoint-5/model.pt", b"r/checkpoint-6/optim.pt", False),
    ],
)
def test_partners_are_sought_within_one_save(path, other, related):
    assert is_one_save(path, other) == is_one_save(other, path) == related


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("codec", [PAIR_PART, ROUNDED_PART])
def test_a_damaged_payload_of_a_part_is_refused_or_has_the_right_size(node, codec, copy):
    tensor, rng, refused = weights(0, 20_000), random.Random(0), 0
    files = [safetensors(w=COPIES[copy](tensor[:12_000])), safetensors(param=tensor[3000:])]
    for data in files if codec == PAIR_PART else files[::-1]:
        (source,) = node.save(data)
    places = node.index.locate(extent.hash for extent in node.index.extents(source.version))
    ((pack, chunk),) = (place for place in places.values() if place.chunk.codec == codec)
    payload, base = node.remote.get(pack, chunk.start, chunk.length), dict(node.reader.fetch([chunk.base]))
    for _ in range(300):
        damaged = bytearray(payload[: rng.choice([3, None, None])])
        damaged[rng.randrange(min(len(damaged), 8))] = rng.randrange(256)
        try:
            assert len(decode_chunk(chunk, damaged, base[chunk.base])) == chunk.size
        except DecodeError:
            refused += 1
    assert 100 < refused < 300


def test_a_legacy_torch_file_is_paired_and_its_nans_are_counted(node):
    def legacy(value):
        torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
        return buffer.getvalue()

    masters = torch.from_numpy(weights(0))
    masters[:2] = torch.nan
    _, source = node.save(legacy({"w": masters.bfloat16()}), legacy({"masters": [masters]}))
    assert (node.codecs(source)[0], node.column(source, "nans")) == (Codec.PAIR, 2)


@pytest.mark.parametrize("header", [b"", b"x", b"xx", b"xxx"])
def test_numbers_in_an_unknown_format_get_deltas_at_any_alignment(node, header):
    tensor = weights(0, 600_000)
    first = cost(node, [header + tensor.tobytes()])
    node.evict(*node.save(b"other"))
    assert cost(node, [header + drift(tensor, 1).tobytes()]) < 0.66 * first
    assert node.sql("SELECT SUM(nans) FROM chunks") == [(0,)]


def test_quantized_weights_in_an_unknown_format_get_deltas(node):
    def quantized(tensor):
        return (tensor * 1500).clip(-127, 127).round().astype("i1").tobytes()

    tensor = weights(0, 2 * MIB)
    first = cost(node, [quantized(tensor)])
    assert cost(node, [quantized(drift(tensor, 1))]) < 0.1 * first


def test_frozen_weights_are_stored_once_though_what_is_before_them_grows_and_shrinks(node):
    frozen, other = weights(0, 2 * MIB).tobytes(), weights(1, 2 * MIB).tobytes()
    first = cost(node, [b"h" * 500 + frozen + other])
    for front, middle in [(777, 0), (3, 0), (90_001, 0), (777, 5)]:
        assert (
            cost(node, [b"h" * front + frozen + b"m" * middle + other]) < (0.25 if middle else 0.08) * first
        )


def test_a_member_of_a_zip_lines_up_whatever_is_before_it(node):
    def keras(config, tensor):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("config.json", config)
            archive.writestr("model.weights.h5", tensor.tobytes())
        return buffer.getvalue()

    tensor = weights(0, 600_000)
    first = cost(node, [keras("0.001", tensor)])
    assert cost(node, [keras("0.00097", drift(tensor, 1))]) < 0.66 * first


def test_text_and_noise_are_still_cut_by_content(node):
    numbers = b"".join(b"%.6f\n" % number for number in weights(0, 300_000).tolist())
    for data, start in itertools.product([numbers, noise(3 * MIB)], [b"", b"inserted"]):
        spent = cost(node, [start + data])
        assert not start or spent < 0.3 * len(data)
    assert node.sql("SELECT COUNT(*) FROM chunks WHERE slot IS NOT NULL") == [(0,)]
