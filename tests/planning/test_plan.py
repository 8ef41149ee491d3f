import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from benchmarks.shapes import MODELS
from megalign import Parallel
from megalign.cli.plan import plan
from megalign.config.loading import load_run
from megalign.engine.cost import CostEstimate
from megalign.engine.workload import Workload
from megalign.errors import UserError
from megalign.hf.read_architecture import read_architecture
from megalign.planning.search import Cluster, LayoutSearch
from megalign.training import memory
from megalign.training.job import Job
from tests.hf.test_vocabulary import CHATML
from tests.image_rows import write_image_rows
from tests.models import sums, write_rows
from tests.ranks import on_ranks
from tests.runs import said
from tests.vision import load_vision

WEIGHTS = 8_030_261_248
"""In Llama 3.1 8B, as published."""
EIGHT_GPUS = Cluster(8, 80 * 2**30, 8)


@pytest.fixture(scope="module")
def llama():
    return read_architecture(AutoConfig.for_model(**MODELS["Llama 3.1 8B"]))


def test_memory_bubble_and_traffic_match_the_textbook_formulas(llama):
    work = Workload(llama, None, element_bytes=2, reference=False, on_gpu=True)
    replicas = CostEstimate(work, Parallel(dp=8), 4096, 4)
    memory = replicas.peak_memory
    assert (memory.weights, memory.gradients, memory.optimizer) == (2 * WEIGHTS, 4 * WEIGHTS, 12 * WEIGHTS / 8)
    assert CostEstimate(work, Parallel(dp=8), 4096, 4, offload=True).peak_memory.optimizer == 0
    assert replicas.traffic == {"dp": 6 * WEIGHTS * 7 / 8, "tp": 0, "cp": 0, "ep": 0, "pp": 0}
    assert [CostEstimate(work, Parallel(pp=4, vpp=vpp, dp=1), 4096, 12).bubble for vpp in (1, 2)] == [3 / 15, 3 / 27]
    assert CostEstimate(work, Parallel(pp=4, dp=1), 4096, 12).traffic["pp"] == 2 * 12 * 4096 * 4096 * 2


def test_the_layouts_fit_come_best_first_and_keep_what_the_user_set(llama):
    def best(gib, *arguments):
        search = LayoutSearch(
            load_run("sft", ["model=m", *arguments], needs_data=False), llama, Cluster(8, gib * 2**30, 8)
        )
        fitting_costs = search.fitting(search.costs(), 100)
        assert all(cost.peak_memory.total <= 0.85 * gib * 2**30 for cost in fitting_costs)
        order = [(cost.offload, search.seconds(cost)) for cost in fitting_costs]
        assert order == sorted(order)
        return fitting_costs

    assert best(1000)[0].parallel == Parallel(dp=8)
    assert 0 < len(best(40)) < len(best(1000))
    assert best(4) == []
    assert {(cost.parallel.tp, cost.recompute) for cost in best(80, "parallel.tp=4", "train.recompute=true")} == {
        (4, True)
    }


def test_colocated_servers_are_counted_awake_and_asleep(llama):
    def plan(*keys):
        layout = [
            "parallel={tp: 8, pp: 1, cp: 1}",
            "train.recompute=true",
            "optim.offload=false",
            "data.max_length=256",
        ]
        run = load_run("grpo", ["model=m", "rollout.engine=vllm", *layout, *keys], needs_data=False)
        search = LayoutSearch(run, llama, EIGHT_GPUS)
        (cost,) = search.costs()
        return cost.peak_memory.activations / 2**30, search.host_memory(cost) / 2**30

    update, host = plan("rollout.urls=http://127.0.0.1")
    assert update < 30
    # A server keeps 2 GiB at all times, and each of its 8 processes takes 4 GiB of the host's memory.
    assert plan("rollout.server.memory=0.5") == pytest.approx((40 + 2, host + 32))
    assert plan("rollout.server={memory: 0.5, sleep: false}")[0] == pytest.approx(40 + 2 + update)
    with pytest.raises(UserError, match=r"weights take 15\.0 GiB of each GPU, .*memory=0\.1 gives it 8\.0"):
        plan("rollout.server.memory=0.1")
    assert plan("rollout.server={memory: 0.1, tp: 4}")[0] == pytest.approx(max(8, update) + 2)


def test_the_layouts_suit_the_teacher_too(llama):
    def layouts(*arguments):
        run = load_run("distill", ["model=m", "distill.teacher=t", *arguments], needs_data=False)
        return [cost.parallel for cost in LayoutSearch(run, llama, Cluster(8, 2**40, 8), {"teacher": teacher}).costs()]

    teacher = read_architecture(AutoConfig.for_model(**MODELS["Qwen3-235B-A22B"] | {"num_hidden_layers": 2}))
    assert max(parallel.pp * parallel.vpp for parallel in layouts()) == 2
    assert {parallel.ep for parallel in layouts("parallel.ep=2")} == {2}


def test_a_layout_that_cannot_fit_gets_a_warning_with_the_settings_that_help(run_in, monkeypatch):
    job = Job.prepare(run_in("run"))
    assert memory.warning(job) is None
    monkeypatch.setattr(memory, "memory_bytes", lambda: 100_000)
    assert all(part in memory.warning(job) for part in ["not expected to fit", "train.recompute=true", "lora.rank"])


def test_the_estimate_counts_the_vocabulary_that_new_tokens_make_lora_train(run_in, tmp_path):
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    job = Job.prepare(run_in("run", "lora.rank=2", f"data.chat_template={template}"))
    trained = sum(map(math.prod, job.spec.trained.values()))
    assert "model.embed_tokens.weight" in job.spec.trained
    assert memory.estimate_cost(job).peak_memory.gradients == 4 * trained


def ask_for_too_much(run):
    from megalign.platform.device import device

    with mock.patch("megalign.Engine.step", lambda *_: torch.empty(2**60, dtype=torch.uint8, device=device())):
        return said(run)


def test_running_out_of_memory_names_the_settings_that_help(run_in):
    (text,) = on_ranks({}, ask_for_too_much, run_in("run", "train.recompute=true"))
    assert "error: rank 0 ran out of memory" in text
    assert "a lower train.microbatch_tokens" in text
    assert "train.recompute" not in text


def make_search(model, *arguments, method="sft", cluster=EIGHT_GPUS, **others):
    return LayoutSearch(load_run(method, ["model=m", *arguments], needs_data=False), model, cluster, others)


def test_a_teachers_hidden_states_grow_with_the_step_and_its_weights_wait_on_the_host(llama):
    def cost(rows):
        fixed = "parallel={tp: 4, pp: 1, cp: 1}", "train.recompute=false", "optim.offload=false"
        sizes = "train.microbatch_tokens=8192", "data.max_length=8192", f"train.batch_size={rows}"
        (only,) = make_search(llama, *fixed, *sizes, "distill.teacher=t", method="distill", teacher=llama).costs()
        return only

    assert cost(66).peak_memory.total - cost(2).peak_memory.total == 32 * 8192 * 4096 * 2
    assert cost(2).idle_bytes(0) == pytest.approx(2 * WEIGHTS / 8, rel=1e-3)


def test_a_layout_that_needs_more_host_memory_than_a_node_has_is_not_advised(llama):
    def fitting(gib):
        search = make_search(llama, "optim.offload=true", cluster=Cluster(8, 80 * 2**30, 8, gib * 2**30))
        return search.fitting(search.costs(), 1)

    # The optimizer alone takes 16 bytes a parameter there.
    assert fitting(512)
    assert not fitting(16 * WEIGHTS / 2**30)


def test_no_advised_layout_is_one_that_the_critic_or_the_quantiser_would_refuse(llama):
    shallow = read_architecture(AutoConfig.for_model(**MODELS["Llama 3.1 8B"] | {"num_hidden_layers": 2}))
    costs = make_search(llama, "rewards=math", method="ppo", critic=shallow.with_scalar_head()).costs()
    assert max(cost.parallel.pp * cost.parallel.vpp for cost in costs) == 2
    narrow = read_architecture(AutoConfig.for_model(**MODELS["Llama 3.1 8B"] | {"intermediate_size": 32}))
    assert {cost.parallel.tp for cost in make_search(narrow, "quantize.format=nvfp4").costs()} == {1, 2}


def test_a_tower_counts_only_if_it_is_loaded_and_twice_if_it_learns_beside_a_reference(tiny_vision, tmp_path):
    folder, with_images = tiny_vision(), write_image_rows(tmp_path, "dpo")
    tower = load_vision(folder).model
    encoder, projector = (sum(p.numel() for p in each.parameters()) for each in (tower.vision_model, tower.connector))

    def added(rows, *arguments):
        """Return the elements that the tower adds to the weights, the gradients and the optimizer's state."""
        given = [f"model={folder}", f"data.train={rows}", "precision=fp32", "parallel.tp=2", "parallel.dp=2"]
        cost = memory.estimate_cost(Job.prepare(load_run("dpo", [*given, *arguments]), count=4, weights=False))
        without = replace(cost, work=replace(cost.work, tower=None)).peak_memory
        assert (cost.peak_memory.activations > without.activations) == (rows == with_images)
        return [(vars(cost.peak_memory)[key] - vars(without)[key]) / 4 for key in ("weights", "gradients", "optimizer")]

    whole = encoder + projector
    assert added(write_rows(tmp_path / "text.jsonl", sums(4, pairs=True))) == [0, 0, 0]
    assert added(with_images) == [whole, 0, 0]
    # Each of the two replicas holds half of Adam's two moments.
    assert added(with_images, "vision.train=projector") == [2 * whole, projector, projector]
    assert added(with_images, "vision.train=all", "lora.rank=2") == [2 * whole, whole, whole]


def test_plan_counts_a_tower_if_an_option_or_a_key_says_that_there_are_images(tiny_vision, capsys):
    def planned(*arguments, **options):
        with mock.patch("megalign.cli.plan.row", side_effect=lambda _, cost: costs.append(cost) or [""] * 11):
            plan("sft", 1, [f"model={tiny_vision()}", "train.batch_size=8", *arguments], top=1, **options)
        return costs[-1].work.tower, capsys.readouterr().out

    costs = []
    tower, text = planned()
    assert tower is None and "--images N adds the vision tower" in text
    # The tiny model cuts a large image into 2 x 2 tiles and adds one of the whole, and each takes 4 tokens.
    tower, text = planned(images=3)
    assert tower.step_tokens == 8 * 3 * 20 and "3 x 20 for images" in text
    assert planned("data.max_image_tokens=10")[0].step_tokens == 8 * 4
