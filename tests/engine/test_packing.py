import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalign import Sample, Totals
from megalign.data.sample import flatten_groups
from megalign.engine.packing import Packer, PackingCache
from megalign.engine.tree import build_tree
from tests.strategies import groups, samples


def row(*parts):
    tokens = np.concatenate(parts)
    return Sample(tokens, np.arange(len(tokens)) > 0)


def size(groups, indices, share=True):
    return len(build_tree(flatten_groups([groups[index] for index in indices]), share, 1).tokens)


@given(st.lists(samples, max_size=6), st.booleans(), st.integers(1, 4))
def test_a_tree_stores_each_prefix_once_and_every_prediction_reads_its_own_prefix(batch, share, multiple):
    tree = build_tree(batch, share, multiple)
    prefix_at = {}
    for segment in tree.segments:
        assert segment.path[segment.shared :].tolist() == list(range(segment.start, segment.stop))
        for depth in range(segment.shared, len(segment.path)):
            prefix_at[segment.path[depth]] = tree.tokens[segment.path[: depth + 1]].tolist()
    assert sorted(prefix_at) == list(range(len(tree.tokens)))

    prefixes = [tuple(sample.tokens[:end]) for sample in batch for end in range(1, len(sample.tokens) + 1)]
    assert tree.uses.sum() == len(prefixes)
    stored = len(set(prefixes)) if share else len(prefixes)
    assert len(tree.tokens) == max(1, -(-stored // multiple)) * multiple
    assert not tree.uses[stored:].any()
    for sample, unpack in zip(batch, tree.unpack, strict=True):
        actual = [[*prefix_at[tree.sources[at]], tree.targets[at]] for at in unpack[: sample.scored]]
        assert actual == [sample.tokens[: index + 1].tolist() for index in np.flatnonzero(sample.mask)]
        assert (unpack[sample.scored :] == len(tree.sources)).all()


@given(st.lists(st.lists(samples, min_size=1, max_size=4), min_size=1, max_size=3), st.booleans())
def test_each_scored_token_of_a_branched_sample_is_predicted_once_from_its_own_branch(chats, share):
    batch = [Sample.from_branches(sequences) for sequences in chats]
    tree = build_tree(batch, share, 1)
    prefix_at = {
        index: tree.tokens[segment.path[: depth + 1]].tolist()
        for segment in tree.segments
        for depth, index in enumerate(segment.path)
    }
    for sequences, sample, unpack, path in zip(chats, batch, tree.unpack, tree.paths, strict=True):
        actual = [[*prefix_at[tree.sources[at]], tree.targets[at]] for at in unpack[: sample.scored]]
        assert actual == [each.tokens[: end + 1].tolist() for each in sequences for end in np.flatnonzero(each.mask)]
        assert tree.tokens[path].tolist() == sequences[-1].tokens.tolist()
    assert tree.uses.sum() == Totals.of([batch]).input_tokens
    if share:
        sequences = [each.tokens for chat in chats for each in chat]
        assert len(tree.tokens) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})


@given(groups, st.integers(1, 60), st.booleans(), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_a_partition_holds_every_group_once_within_the_budget_with_equal_microbatch_counts(
    step, budget, share, ranks, stages, interleaved
):
    partition = Packer(budget, share, 0.01, ranks, stages, interleaved).partition(step)
    assert not interleaved or len(partition[0]) in range(2 * stages, 1000, stages)
    microbatches = [indices for rank in partition for indices in rank]
    assert sorted(index for indices in microbatches for index in indices) == list(range(len(step)))
    assert len(partition) == ranks
    assert len({len(rank) for rank in partition}) == 1
    assert all(len(indices) <= 1 or size(step, indices, share) <= budget for indices in microbatches)
    assert sum(any(rank) for rank in partition) == min(ranks, len(step))


def test_eight_rows_of_seven_tokens_with_a_budget_of_eight_make_eight_microbatches():
    (rank,) = Packer(8).partition([[row(np.full(7, n))] for n in range(8)])
    assert sorted(rank) == [[n] for n in range(8)]


def test_groups_with_one_prompt_meet_in_one_microbatch():
    step = [[row(np.full(50, n % 3), np.full(5, 10 + n))] for n in range(12)]
    (rank,) = Packer(70).partition(step)
    assert sorted(rank) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert [size(step, indices) for indices in rank] == [70, 70, 70]


def test_ranks_are_balanced_by_attention_as_well_as_tokens():
    step = [[row(np.full(length, n))] for n, length in enumerate([400, *[100] * 10])]
    # The long row costs 400 + 800, and each short one 100 + 50.
    partition = Packer(4096, attention_cost=0.01, ranks=2).partition(step)
    assert sorted(len(rank[0]) for rank in partition) == [2, 9]


@pytest.mark.parametrize(
    ("rows", "median", "ranks"), [(512, 1200, 8), (1024, 500, 8), (4096, 150, 8), (2048, 1400, 32)]
)
def test_many_microbatches_are_as_few_as_their_tokens_allow_on_nearly_equal_ranks(rows, median, ranks):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, rows).clip(30, 4096).astype(int)
    partition = Packer(4096, attention_cost=4e-5, ranks=ranks).partition(
        [[row(np.full(n, i))] for i, n in enumerate(lengths)]
    )
    rank_lengths = [lengths[np.concatenate(rank).astype(int)] for rank in partition]
    costs = [(share + 2e-5 * share**2).sum() for share in rank_lengths]
    assert sorted(np.concatenate(rank_lengths)) == sorted(lengths)
    assert max(lengths[indices].sum() for rank in partition for indices in rank) <= 4096
    assert len(partition[0]) >= 20
    # One fewer would have to be over 99.5% full.
    assert lengths.sum() / (4096 * ranks * (len(partition[0]) - 1)) > 0.995
    assert max(costs) / min(costs) <= 1.03


def test_prefetched_groups_are_packed_once_even_after_values_are_attached():
    packed = []
    cache = PackingCache(lambda groups: packed.append(groups) or len(packed))
    this, following = ([[row(np.full(5, n))], [row(np.full(7, n))]] for n in (1, 2))
    cache.prefetch(this)
    cache.prefetch(following)
    assert cache.find([[sample.with_values(reward=1) for sample in group] for group in this]) == 1
    assert cache.find(following) == 2
    assert [cache.find(other) for other in (this[::-1], [flatten_groups(this)], this[:1])] == [None] * 3
    assert len(packed) == 2


def test_a_pipeline_gets_a_microbatch_for_each_stage():
    (rank,) = Packer(4096, stages=4).partition([[row(np.full(10, n))] for n in range(8)])
    assert [len(indices) for indices in rank] == [2, 2, 2, 2]
