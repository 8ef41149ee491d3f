"""Reference log-probs are computed once, and are kept neither in memory nor in checkpoints."""

import time
import tracemalloc
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from megalign import Sample
from megalign.data.sample import flatten_groups
from megalign.recipes import RECIPES
from megalign.recipes.logprob_store import LogprobStore
from tests.ranks import on_ranks
from tests.runs import metrics_of, said


def recipe_with_counter(method):
    """Return a recipe whose reference gives each token a log-prob of minus its id, and the samples that it has run."""
    counter = SimpleNamespace(samples=0)

    def logprobs(groups, weights):
        samples = flatten_groups(groups)
        counter.samples += len(samples)
        return -torch.cat([torch.tensor(each.tokens[each.mask], dtype=torch.float32) for each in samples])

    return RECIPES[method](RECIPES[method].section(), SimpleNamespace(logprobs=logprobs)), counter


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_two_epochs_run_the_reference_once_and_keep_nothing_in_memory_or_in_the_state(method):
    recipe, counter = recipe_with_counter(method)
    tracemalloc.start()
    for number in [*range(100), *range(100)]:
        ((sample,),) = recipe.with_reference([[Sample(np.full(5001, number), np.arange(5001) > 0)]])
        assert (sample.values["reference_logprobs"] == -number).all()
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    assert counter.samples == 100
    assert sum(trace.size for trace in held.traces) < 10 * 5000 * 4
    assert recipe.state() == {}


def pair_of(first, second):
    return [Sample([1, first, first + 1], [0, 1, 1]), Sample([1, second], [0, 1])]


def test_a_prefetched_step_reuses_what_was_cached_before_and_after_the_prefetch():
    recipe, counter = recipe_with_counter("dpo")
    recipe.prepare([pair_of(10, 20)])
    rows = [pair_of(50, 60), pair_of(10, 20), pair_of(30, 70), pair_of(30, 40)]
    recipe.prefetch(rows)
    recipe.prepare([pair_of(30, 40)])
    with mock.patch.object(Sample, "with_values", side_effect=AssertionError("the prefetched copies were not used")):
        samples = flatten_groups(recipe.prepare(rows))
    expected = [[-50, -51], [-60], [-10, -11], [-20], [-30, -31], [-70], [-30, -31], [-40]]
    assert [sample.values["reference_logprobs"].tolist() for sample in samples] == expected
    assert counter.samples == 2 + 2 + 4


def test_equal_samples_of_a_step_get_the_logprobs_of_the_first_one_as_later_epochs_will():
    model = SimpleNamespace(logprobs=lambda groups, weights: -torch.arange(6.0))
    recipe, rows = RECIPES["dpo"](RECIPES["dpo"].section(), model), [pair_of(10, 20), pair_of(10, 30)]
    for _ in range(2):
        found = [sample.values["reference_logprobs"].tolist() for sample in flatten_groups(recipe.prepare(rows))]
        assert found == [[0, -1], [-2], [0, -1], [-5]]


def test_a_checkpoint_waits_until_the_logprobs_of_its_steps_are_in_the_file(tmp_path):
    recipe, _ = recipe_with_counter("dpo")
    recipe.reference_cache, write = LogprobStore(tmp_path / "cache.sqlite"), LogprobStore._write
    with mock.patch.object(LogprobStore, "_write", lambda *arguments: time.sleep(0.2) or write(*arguments)):
        recipe.prepare([pair := pair_of(10, 20)])
        recipe.state()
    with closing(LogprobStore(tmp_path / "cache.sqlite")) as reader, closing(recipe.reference_cache):
        assert len(reader.get(sample.digest() for sample in pair)) == 2


def test_the_logprobs_in_an_earlier_releases_checkpoint_are_used():
    recipe, counter = recipe_with_counter("dpo")
    pair = [Sample([1, 2, 3], [0, 1, 1]), Sample([1, 4], [0, 1])]
    digests = np.array([list(sample.digest()) for sample in pair], np.uint8)
    values = np.float32([-0.5, -0.25, -8])
    recipe.restore({"reference.digests": digests, "reference.lengths": np.array([2, 1]), "reference.logprobs": values})
    assert [each.values["reference_logprobs"].tolist() for each in recipe.prepare([pair])[0]] == [[-0.5, -0.25], [-8]]
    assert counter.samples == 0


def test_a_changed_byte_makes_a_sample_count_as_missing(tmp_path):
    store = LogprobStore(path := tmp_path / "a name? #1%.sqlite")
    store.add({b"first": np.float32([-1.25] * 4), b"second": np.float32([-3])})
    store.close()
    path.write_bytes(path.read_bytes().replace(np.float32(-1.25).tobytes(), np.float32(-7).tobytes(), 1))
    assert {key: row.tolist() for key, row in store.get([b"first", b"second"]).items()} == {b"second": [-3]}
    store.close()


def count_reference_rows(whole, damaged):
    from megalign import Engine

    with mock.patch.object(Engine, "logprobs", autospec=True, side_effect=Engine.logprobs) as forward:
        said(whole)
        rows = sum(len(call.args[1]) for call in forward.call_args_list)
    said(damaged, lambda context: context.progress.step == 3)
    for path in Path(damaged.output).glob("*.sqlite"):
        path.write_bytes(b"damaged" * 1000)
    return rows, said(damaged)


@pytest.mark.full
def test_a_run_computes_each_row_once_saves_none_and_survives_a_damaged_cache(run_in, tmp_path):
    runs = [run_in(name, "train.steps=9", "checkpoint.every=1", "checkpoint.keep=9", dp=2) for name in ("a", "b")]
    rows, text = on_ranks({"dp": 2}, count_reference_rows, *runs)[0]
    assert rows == 7
    assert len({path.stat().st_size for path in (tmp_path / "a").glob("checkpoints/*/recipe-*")}) == 1
    assert text.count("some log-probs are computed again") == 1
    losses, expected = ([line["loss"] for line in metrics_of(tmp_path / name)] for name in "ba")
    assert losses == pytest.approx(expected, rel=1e-4)
