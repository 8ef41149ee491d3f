"""`verify` compares a step with images against plain transformers, the vision tower's gradients included."""

import pytest

from megalign.config.loading import load_run
from megalign.training.job import Job
from megalign.verify.compare import comparable, compare
from megalign.verify.reference import write_expected
from tests.image_rows import write_image_rows
from tests.online import REWARDS
from tests.ranks import full, on_ranks

ONLINE = [f"rewards={REWARDS}:checksum", "rollout.max_new_tokens=8"]


def give_every_image_the_first_ones_pixels():
    from megalign.data.images.processor import ImageProcessor

    pixels, first = ImageProcessor.pixels, {}
    ImageProcessor.pixels = lambda self, image: pixels(self, first.setdefault(image.size, image))


def swap_the_rows_and_columns_of_positions():
    from megalign.engine import images

    positions = images.three_axis_positions
    images.three_axis_positions = lambda *arguments: positions(*arguments)[:, [0, 2, 1]]


def compare_each(inject_fault, steps):
    if inject_fault:
        inject_fault()
    return [compare(*step) for step in steps]


@pytest.fixture
def verdicts(tiny_vision, tmp_path):
    def verify(cases, *common, inject_fault=None, layers=None):
        steps = []
        for number, (method, family, *arguments) in enumerate(cases):
            given = [f"model={tiny_vision(family)}", f"data.train={write_image_rows(tmp_path, method)}"]
            given += [each.format(other=tiny_vision(family, 1)) for each in arguments]
            job = comparable(Job.prepare(load_run(method, [*given, "precision=fp32", *common]), layers))
            expected = tmp_path / f"expected{number}"
            steps.append((job, write_expected(job, job.batch(1), expected), expected))
        reports = on_ranks({"dp": job.ranks}, compare_each, inject_fault, steps)[0]
        return [(job, report) for (job, *_), report in zip(steps, reports, strict=True)]

    return verify


@pytest.mark.parametrize(
    ("cases", "layout", "layers"),
    [
        (
            [("dpo", "qwen3_vl", "vision.train=all"), ("grpo", "idefics3", "vision.train=all", "lora.rank=2", *ONLINE)],
            [],
            2,
        ),
        full(
            [
                ("sft", "smolvlm", "vision.train=projector", "data.max_image_tokens=4"),
                ("dpo", "gemma3", "vision.train=all", "reference={other}"),
                ("dpo", "qwen3_vl_moe", "vision.train=all", "lora.rank=2", "lora.targets=[all-linear, experts]"),
                ("sft", "qwen3_5_moe", "vision.train=all"),
                ("kto", "qwen3_vl_moe"),
                ("reward", "gemma3", "vision.train=projector", "lora.rank=2", "lora.full=[embed_tokens]"),
                ("reward", "idefics3", "vision.train=all"),
                ("distill", "qwen3_5", "distill.teacher={other}", "vision.train=projector"),
                ("ppo", "qwen3_vl", "vision.train=all", *ONLINE),
                ("iterative_dpo", "gemma3", *ONLINE),
            ],
            ["parallel.tp=2"],
            None,
        ),
    ],
)
def test_a_correct_step_passes(verdicts, cases, layout, layers):
    for case, (job, report) in zip(cases, verdicts(cases, *layout, layers=layers), strict=True):
        assert [check for check in report.step + report.gradients if not check.passed] == [], case
        assert max(check.difference for check in report.gradients) < 1e-4, case
        assert {check.name for check in report.gradients} >= job.spec.trained_in_tower.keys()
        assert bool(job.spec.trained_in_tower) == any("vision.train" in each for each in case)


@pytest.mark.parametrize(
    "inject_fault", [give_every_image_the_first_ones_pixels, full(swap_the_rows_and_columns_of_positions)]
)
def test_wrong_pixels_or_positions_fail(verdicts, inject_fault):
    ((_, report),) = verdicts([("sft", "qwen3_vl", "vision.train=projector")], inject_fault=inject_fault)
    failed = {check.name for check in report.step + report.gradients if not check.passed}
    assert {"log-probs", "model.visual.merger.linear_fc1.weight"} <= failed
