import pytest
from support.dataplane import bf16, drift, flip, safetensors, weights

from ckptfs.data.write.sketches import delta_limit
from ckptfs.errors import Damaged
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs_accel import DELTA_THRESHOLD, Codec

pytestmark = pytest.mark.slow(on="postgres")
PLANES, DELTA, PAIR = Codec.PLANES, Codec.DELTA, Codec.PAIR
W = weights(0)


def step(number, tensor=W):
    return safetensors(w=drift(tensor, number))


def test_deltas_refer_to_the_keyframe_and_never_to_each_other(node):
    sources = [node.save(step(number))[0] for number in range(4)]
    assert [node.codecs(source) for source in sources] == [[PLANES]] + 3 * [[DELTA, PLANES]]
    assert [node.restore(source) for source in sources] == [step(number) for number in range(4)]
    assert node.index.keyframe_versions() == {sources[0].version}


def test_a_series_packed_in_one_call_gets_its_deltas(node):
    sources = node.save(*(step(number) for number in range(4)))
    assert [node.codecs(source)[0] for source in sources] == [PLANES, DELTA, DELTA, DELTA]
    assert node.remote.gets == []


def test_ranks_and_runs_with_the_same_names_each_find_their_own_past(node):
    ranks = [weights(rank) for rank in range(12)]
    first = node.save(*(step(0, rank) for rank in ranks))
    node.evict(*first)
    second = node.save(*(step(1, rank) for rank in reversed(ranks)))
    assert [node.chain(source)[1:] for source in reversed(second)] == [node.chain(each) for each in first]


def test_a_tensor_that_drifted_too_far_becomes_the_new_keyframe(node):
    far = drift(W, 9, scale=0.01)
    *_, keyframe, last = (node.save(data)[0] for data in (step(0), step(1), step(2, far), step(3, far)))
    assert node.chain(last)[1:] == node.chain(keyframe)
    assert node.index.keyframe_versions() == {keyframe.version}


def test_the_limit_falls_to_the_mean_cost_so_far():
    assert delta_limit(100, []) == DELTA_THRESHOLD
    assert delta_limit(100, [20, 30, 50]) == 0.5


@pytest.mark.parametrize("hot", ["there", "evicted", "damaged"])
def test_a_keyframe_is_fetched_only_without_a_good_hot_copy(node, hot):
    (first,) = node.save(step(0))
    if hot == "evicted":
        node.evict(first)
    if hot == "damaged":
        first.file.write_bytes(step(5))
    (second,) = node.save(step(1))
    assert len(node.remote.gets) == (hot != "there")
    assert node.codecs(second) == [DELTA, PLANES]
    assert node.restore(second) == step(1)


def test_nothing_is_fetched_where_a_delta_cannot_pay(node):
    for seed in range(5):
        node.evict(*node.save(safetensors(moment=weights(seed))))
    assert node.remote.gets == []


def test_a_new_node_carries_on_from_the_records(node, make_node):
    node.save(step(0))
    other = make_node(node.remote)
    for name, _ in node.remote.puts:
        other.load_pack_of(node, name)
        assert other.index.pack_records([name])[name] == node.index.pack_records([name])[name]
    assert other.sql("SELECT * FROM changes") == []
    assert other.codecs(other.save(step(1))[0]) == [DELTA, PLANES]


@pytest.mark.parametrize("master_first", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
def test_a_master_and_its_copy_pair_in_any_order_within_three_chunks(node, master_first, calls):
    for number in range(2):
        tensor = drift(W, number)
        files = {"copy": safetensors(w=bf16(tensor)), "master": safetensors(master=tensor)}
        names = sorted(files, reverse=master_first)
        parts = [names] if calls == 1 else [names[:1], names[1:]]
        saved = [source for part in parts for source in node.save(*(files[name] for name in part))]
        sources = dict(zip(names, saved, strict=True))
        assert {name: node.restore(source) for name, source in sources.items()} == files
    if master_first and calls == 2:
        assert node.codecs(sources["copy"]) == [ROUNDED, DELTA, PLANES]
    else:
        assert node.codecs(sources["master"]) == [PAIR, DELTA, PLANES]
    savings = node.index.savings()
    assert min(savings.pairing, savings.delta, savings.planes) > 10_000
    assert savings.raw - sum(savings[2:8]) == savings.stored < savings.packed


def test_a_copy_that_is_nearly_the_rounded_master_is_not_derived_from_it(node):
    node.save(safetensors(master=W))
    copy = bf16(W)
    copy[1] ^= 1
    (source,) = node.save(safetensors(w=copy))
    assert node.restore(source) == safetensors(w=copy)


def test_a_damaged_keyframe_is_shunned_until_it_is_repaired(node):
    first, second = node.save(step(0), step(1))
    flip(node.remote, node.chain(first)[0])
    with pytest.raises(Damaged):
        node.restore(second)
    assert node.index.bad_extents(second.version) == node.index.extents(second.version)[-1:]
    (third,) = node.save(step(2))
    assert node.codecs(third) == [PLANES]

    assert node.packer().pack([first]) == {}
    assert node.codecs(first) == [PLANES]  # not a delta against the third, though that would pay
    assert node.index.bad_extents(second.version) == []
    assert node.restore(second) == step(1)


def test_a_chunk_with_a_bad_base_is_no_dedup_hit(node):
    first, second = node.save(step(0), step(1))
    node.index.mark_bad(node.chain(first)[0].chunk.hash)
    (again,) = node.save(step(1))
    assert node.codecs(again) == node.codecs(second) == [PLANES]


def test_a_keyframe_found_damaged_while_packing_does_not_stop_it(node):
    (first,) = node.save(step(0))
    node.evict(first)
    flip(node.remote, node.chain(first)[0])
    assert node.restore(node.save(step(1))[0]) == step(1)
    assert node.index.bad_extents(first.version)
