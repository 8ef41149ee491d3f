import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megalign import Loss, Moe, NonFiniteError, Optim, Sample, UserError
from megalign.data.sample import flatten_groups
from tests import reference, strategies
from tests.models import VOCABULARY, random_steps
from tests.ranks import arrays, engine_for, full, layout_name, on_ranks


def nll(out, batch):
    return Loss(batch.token_mean(-out.logprobs))


def packed_logprobs(folder, layout, steps):
    engines = [engine_for(folder, layout, microbatch_tokens=budget) for budget in (12, 4096)]
    return [[[out.logprobs.numpy() for out in engine.forward(groups)] for engine in engines] for groups in steps]


@pytest.mark.parametrize("layout", [{}, full({"tp": 2, "dp": 2}), full({"cp": 3})], ids=layout_name)
def test_packing_never_changes_a_samples_logprobs(layout, tiny):
    steps = []

    @settings(max_examples=40)
    @given(st.data())
    def draw(data):
        steps.append(data.draw(strategies.groups))

    draw()
    folder = tiny("qwen2")
    model = reference.load(folder).requires_grad_(False)
    for groups, packings in zip(steps, on_ranks(layout, packed_logprobs, folder, layout, steps)[-1], strict=True):
        alone = [reference.logprobs(model, list(sample.branches())) for sample in flatten_groups(groups)]
        for packed in packings:
            for found, wanted in zip(packed, alone, strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-5)


def one_step(folder, layout, groups, loss, budgets):
    results = []
    for budget in budgets:
        engine = engine_for(folder, layout, microbatch_tokens=budget)
        results.append((engine.forward_backward(groups, loss), arrays(engine.hf_gradients())))
    return results


def assert_sft_gradients(gradients, folder, groups):
    for name, wanted in reference.train(folder, "sft", [groups])["gradients"].items():
        assert np.linalg.norm(gradients[name] - wanted) <= 1e-4 * np.linalg.norm(wanted), name


def nll_valued_as_told(out, batch):
    return Loss(batch.token_mean(batch["loss"][:, None] - out.logprobs + out.logprobs.detach()))


@pytest.mark.parametrize("layout", [{}, {"dp": 2}], ids=layout_name)
def test_one_token_at_loss_4_and_nine_at_loss_1_make_1_3_and_one_gradient(layout, tiny):
    groups = [[Sample([5, 6], [0, 1], {"loss": 4})], [Sample(range(10, 20), [0] + [1] * 9, {"loss": 1})]]
    for metrics, gradients in on_ranks(layout, one_step, tiny(), layout, groups, nll_valued_as_told, [1, 100])[0]:
        assert metrics["loss"] == pytest.approx(1.3)
        assert_sft_gradients(gradients, tiny(), groups)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"dp": 2, "pp": 2}, full({"dp": 2, "tp": 2})], ids=layout_name)
@pytest.mark.parametrize("lengths", [[9], [200, 3, 4, 5, 6, 7]], ids=["one row", "long and short rows"])
def test_ranks_with_unequal_work_or_none_finish_with_the_gradient_of_one(layout, lengths, tiny):
    groups = [[Sample(np.arange(length) + length % 50, np.arange(length) > 0)] for length in lengths]
    ((_, gradients),) = on_ranks(layout, one_step, tiny(), layout, groups, nll, [8])[0]
    assert_sft_gradients(gradients, tiny(), groups)


def first_group_only(out, batch):
    return Loss(-out.logprobs.mean() if batch["first"].all() else torch.zeros((), device=out.logprobs.device))


def test_a_microbatch_whose_loss_is_a_constant_does_not_stall_the_pipeline(tiny):
    groups = [[Sample([n, 8, 9], [0, 1, 1], {"first": n == 2})] for n in (2, 3)]
    ((metrics, gradients),) = on_ranks({"pp": 2}, one_step, tiny(), {"pp": 2}, groups, first_group_only, [1])[0]
    assert_sft_gradients(gradients, tiny(), groups[:1])
    assert (metrics["tokens"], metrics["computed_tokens"]) == (6, 6)


def test_a_shared_prompt_is_computed_once(tiny):
    groups = [[Sample([*range(10), 20 + n, 30], [0] * 10 + [1, 1])] for n in range(4)]
    ((metrics, _),) = on_ranks({}, one_step, tiny(), {}, groups, nll, [100])[0]
    assert (metrics["tokens"], metrics["computed_tokens"]) == (48, 18)


def bf16_steps(folder, layout):
    engine = engine_for(folder, layout, precision="bf16", optim=Optim(eps=1e-12))
    weights = []
    for rates in ([0.0], [1e-4] * 12):
        for lr in rates:
            engine.forward_backward(random_steps("sft")[0][:2], nll)
            dtypes = {gradient.dtype for _, gradient in engine.hf_gradients()} if lr == 0 else None
            assert dtypes in (None, {torch.float32})
            engine.step(lr)
        weights.append(arrays(engine.hf_weights()))
    return weights


def test_bf16_weights_stay_at_lr_0_and_collect_updates_too_small_for_them(tiny):
    folder = tiny(dtype=torch.bfloat16)
    still, moved = on_ranks({"dp": 2}, bf16_steps, folder, {"dp": 2})[0]
    start = arrays((name, p.detach()) for name, p in reference.load(folder).named_parameters())
    np.testing.assert_equal(still, start)
    # From 0.125 to 0.25 bf16 values lie 1e-3 apart, so without a master copy each step of 1e-4 would round away.
    name = "model.layers.0.mlp.up_proj.weight"
    coarse = (abs(start[name]) > 0.13) & (abs(start[name]) < 0.24)
    assert (moved[name] != start[name])[coarse].mean() > 0.8


def own_embedding_after_training(folder, layout):
    engine = engine_for(folder, layout, optim=Optim(lr=reference.LR, weight_decay=0.1, clip=reference.CLIP))
    for groups in random_steps("sft"):
        engine.forward_backward(groups, nll)
        engine.step()
    engine._wait_for_weights()
    weight = engine._model.chunks[0].shared_embedding_or_output_weight()
    return None if weight is None else weight.detach().cpu().numpy()


@pytest.mark.parametrize("layout", [{"pp": 2, "dp": 2}, full({"pp": 4})], ids=layout_name)
def test_both_copies_of_a_tied_embedding_stay_equal(layout, tiny):
    first, *_, last = on_ranks(layout, own_embedding_after_training, tiny(), layout)
    np.testing.assert_array_equal(first, last)
    wanted = reference.train(tiny(), "sft", random_steps("sft"))["weights"]["model.embed_tokens.weight"]
    np.testing.assert_allclose(last, wanted, atol=2e-5)


def every_next_token(folder, layout):
    engine = engine_for(folder, layout)
    outputs = engine.forward([[Sample([5, 6, token], [0, 0, 1]) for token in range(VOCABULARY)]])
    return sum(math.exp(out.logprobs) for out in outputs), arrays(engine.hf_weights())["lm_head.weight"].shape


def test_the_padding_of_a_vocabulary_gets_no_probability_and_is_not_exported(tiny):
    total, shape = on_ranks({"tp": 2}, every_next_token, tiny("llama3"), {"tp": 2})[0]
    assert total == pytest.approx(1, abs=1e-5)
    assert shape == (VOCABULARY, 32)


def passes_after_prefetch(folder, layout):
    engine, good = engine_for(folder, layout), random_steps("sft")[0]
    bad = [*good, [Sample([5, VOCABULARY], [0, 1])]]
    expected = np.concatenate([out.logprobs for out in engine.forward(good)])
    engine.prefetch(good)
    engine.prefetch(bad)
    with pytest.raises(UserError, match=f"token id {VOCABULARY} is outside"):
        engine.forward(bad)
    return np.asarray(engine.logprobs(good)), expected


def test_a_prefetch_changes_no_logprob_and_leaves_a_bad_token_to_the_pass_on_every_rank(tiny):
    for found, expected in on_ranks({"dp": 2}, passes_after_prefetch, tiny(), {"dp": 2}):
        np.testing.assert_array_equal(found, expected)


def nan_loss(out, batch):
    return Loss(batch.sample_mean(out.logprobs.sum(-1) * batch["factor"]))


def nan_gradient(out, batch):
    total = out.logprobs.sum(-1)
    return Loss(batch.sample_mean((total - total.detach() + batch["factor"].nan_to_num()).sqrt()))


def survive_non_finite(folder, layout):
    engine = engine_for(folder, layout, optim=Optim(lr=1e-3, clip=0))
    groups = [[Sample([n, 8, 9], [0, 1, 1], {"factor": factor})] for n, factor in enumerate([1, math.nan])]
    messages = []
    for loss in (nan_loss, nan_gradient):
        try:
            engine.forward_backward(groups, loss)
            engine.step()
        except NonFiniteError as error:
            messages.append(str(error))
    weights = arrays(engine.hf_weights())
    engine.forward_backward(groups, nll)
    return messages, weights, engine.step()


def test_a_non_finite_step_on_one_rank_stops_all_before_it_reaches_the_weights(tiny):
    layout = {"dp": 2, "pp": 2}
    start = arrays((name, p.detach()) for name, p in reference.load(tiny()).named_parameters())
    (next_norm,) = reference.train(tiny(), "sft", [[[Sample([n, 8, 9], [0, 1, 1])] for n in range(2)]])["norms"]
    for (loss, gradient), weights, norm in on_ranks(layout, survive_non_finite, tiny(), layout):
        assert loss.startswith("the loss is nan")
        assert gradient.startswith("the gradient's norm is nan")
        np.testing.assert_equal(weights, start)
        assert norm == pytest.approx(next_norm, rel=1e-4)


def misuse(folder, other):
    engine, groups = engine_for(folder, {}), random_steps("sft")[0]
    calls = [
        engine.step,
        lambda: engine.forward([]),
        lambda: engine.forward(flatten_groups(groups)),
        lambda: engine.forward([[Sample([1, VOCABULARY], [0, 1])]]),
        lambda: engine.forward(groups, weights="old"),
        lambda: [engine.forward_backward(groups, nll) for _ in range(2)],
        lambda: engine.save(folder),
        lambda: engine_for(folder, {"tp": 2}),
        lambda: engine_for(folder, {}, reference=other),
        lambda: engine_for(folder, {}, precision="fp16"),
        lambda: engine.save(folder / "new", adapter=True),
        lambda: engine_for(folder, {}, moe=Moe(aux_loss=0.1)),
    ]
    messages = []
    for call in calls:
        try:
            call()
        except UserError as error:
            messages.append(str(error))
    return messages


def test_misuse_of_the_engine_is_named(tiny):
    wanted = [
        "needs the gradients",
        "at least one group",
        "a list of at least one Sample",
        "token id 257",
        "not 'old'",
        "call step()",
        "not empty",
        "tp x pp x cp must divide 1",
        "model_type is qwen3, not llama",
        "not 'fp16'",
        "no adapter",
        "needs a model with experts",
    ]
    for message, part in zip(on_ranks({}, misuse, tiny(), tiny("qwen3"))[0], wanted, strict=True):
        assert part in message


def test_scored_tokens_that_all_lie_on_one_context_parallel_rank_give_the_gradient_of_one(tiny):
    groups = [[Sample(np.arange(2, 162), np.arange(160) > 157)]]
    ((metrics, gradients),) = on_ranks({"cp": 2}, one_step, tiny(), {"cp": 2}, groups, nll, [200])[0]
    assert metrics["loss"] == pytest.approx(reference.train(tiny(), "sft", [groups])["losses"][0], rel=1e-5)
    assert_sft_gradients(gradients, tiny(), groups)


def passes_between_gradients_and_step(folder, layout):
    engine = engine_for(folder, layout, optim=Optim(lr=reference.LR, weight_decay=0.1, clip=reference.CLIP))
    losses, steps = [], random_steps("sft")
    for groups in steps:
        losses.append(engine.forward_backward(groups, nll)["loss"])
        engine.forward(groups)
        engine.step()
    return losses, arrays(engine.hf_weights())


def test_an_overlapped_gather_brings_every_update_whatever_runs_in_between(tiny):
    wanted = reference.train(tiny("llama3"), "sft", random_steps("sft"))
    for losses, weights in on_ranks({"dp": 2}, passes_between_gradients_and_step, tiny("llama3"), {"dp": 2}):
        assert losses == pytest.approx(wanted["losses"], rel=1e-5)
        for name, weight in weights.items():
            np.testing.assert_allclose(weight, wanted["weights"][name], atol=1e-4)


def every_count_of_microbatches(folder, layout, groups):
    engine = engine_for(folder, layout, microbatch_tokens=1)
    results = []
    for count in range(1, len(groups) + 1):
        results.append((engine.evaluate(groups[:count], nll), engine.forward_backward(groups[:count], nll)))
        engine.step(0.0)
    return results


@pytest.mark.parametrize("layout", [{"pp": 2, "vpp": 3}, full({"pp": 3, "vpp": 2})], ids=layout_name)
def test_virtual_stages_take_any_number_of_rows(layout, tiny):
    folder, groups = (
        tiny(num_hidden_layers=7),
        [[Sample(np.arange(n, 2 * n + 2), np.arange(n + 2) > 0)] for n in range(8)],
    )
    model = reference.load(folder)
    for count, passes in enumerate(on_ranks(layout, every_count_of_microbatches, folder, layout, groups)[0], 1):
        wanted = reference.sft_loss(model, None, groups[:count]).item()
        assert [metrics["loss"] for metrics in passes] == pytest.approx([wanted] * 2, rel=1e-5)


def reference_passes(folder, frozen, layout):
    engine, groups = engine_for(folder, layout, reference=frozen), random_steps("sft")[0]
    passes = [[out.logprobs.numpy() for out in engine.forward(groups, weights="reference")] for _ in range(2)]
    held = engine._reference
    whole = sum(slot.parameter.nbytes for slot in held.slots)
    kept = sum(piece.nbytes for copy in held.offloaded.copies for piece in copy.saved)
    return passes, kept / whole, sum(tensor.untyped_storage().nbytes() for tensor in held.tensors)


def test_between_passes_each_replica_keeps_only_its_share_of_the_reference(tiny):
    layout, frozen = {"dp": 3}, tiny("qwen3_moe", seed=1)
    model = reference.load(frozen).requires_grad_(False)
    wanted = np.concatenate([reference.logprobs(model, sample) for sample in flatten_groups(random_steps("sft")[0])])
    for passes, share, resident in on_ranks(layout, reference_passes, tiny("qwen3_moe"), frozen, layout):
        assert (share, resident) == (pytest.approx(1 / 3, abs=1e-3), 0)
        for found in passes:
            np.testing.assert_allclose(np.concatenate(found), wanted, atol=1e-5)


def with_a_metric_of_its_own(out, batch):
    name = f"metric {int(batch['number'][0])}"
    return Loss(batch.token_mean(-out.logprobs), **{name: batch["number"].sum()})


def results_without_pickles(folder, layout):
    engine = engine_for(folder, layout, microbatch_tokens=1)
    groups = [[Sample([n, 8, 9], [0, 1, 1], {"number": n})] for n in (2, 3, 4)]
    engine.evaluate(groups, with_a_metric_of_its_own)
    with mock.patch("torch.distributed.all_gather_object", side_effect=AssertionError):
        return engine.evaluate(groups[:2], with_a_metric_of_its_own), [
            out.logprobs.tolist() for out in engine.forward(groups)
        ]


def test_results_reach_every_rank_as_tensors_once_the_metrics_names_are_known(tiny):
    first, *others = on_ranks({"dp": 2, "pp": 2}, results_without_pickles, tiny(), {"dp": 2, "pp": 2})
    assert others == [first] * 3
    assert {name: value for name, value in first[0].items() if "metric" in name} == {"metric 2": 2, "metric 3": 3}
