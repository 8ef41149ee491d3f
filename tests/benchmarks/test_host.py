"""The simulation of a large job's host work runs the real loop, and counts the device's work rightly."""

import pytest

from benchmarks.host import GPU_FLOPS, WEIGHTS_8B, Size, StepTime, simulate

SMALL = Size(ranks=4, rows=8, tokens=1000, microbatch_tokens=4096)


@pytest.mark.parametrize(
    ("method", "flops_a_weight"),
    [
        ("dpo", {"DPO, first epoch": 8, "DPO, later epochs": 6}),
        pytest.param("sft", {"SFT": 6}, marks=pytest.mark.full),
        pytest.param("grpo", {"GRPO, the update": 6}, marks=pytest.mark.full),
    ],
)
def test_each_step_runs_one_ranks_share_and_a_reference_pass_only_for_new_rows(method, flops_a_weight):
    lines = simulate(method, SMALL)
    assert list(lines) == list(flops_a_weight)
    for name, steps in lines.items():
        expected = flops_a_weight[name] * WEIGHTS_8B * SMALL.rows * SMALL.tokens / GPU_FLOPS
        assert [step.device for step in steps] == pytest.approx([expected] * SMALL.steps, rel=0.12)
        assert all(step.main_thread > 0 and step.between_launches > 0 for step in steps)


def test_other_threads_are_hidden_only_while_they_take_less_than_the_step():
    times = {"device": 10, "main_thread": 0.25, "transfers": 0.125, "between_launches": 1}
    assert StepTime(**times, other_threads=9).exposed == 0.375
    assert StepTime(**times, other_threads=11).exposed == 2.375
