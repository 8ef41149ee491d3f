"""A run that is interrupted and resumed, against the same run unbroken."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from megalign import UserError
from megalign.config.loading import load_run
from megalign.training.start import train
from tests.models import save_tiny, sums, write_rows
from tests.ranks import full, layout_name, on_ranks
from tests.runs import metrics_of, results_of, said, steps_saved, train_all

# Seven rows in batches of 3: step 3 is a short one that ends an epoch, and step 4 lies inside the second.
SEVEN = ["train.steps=7", "optim.schedule=cosine", "optim.warmup_steps=2", "train.microbatch_tokens=100"]
LORA = ["lora.rank=4", "lora.dropout=0.3", "lora.full=embed_tokens"]


@pytest.mark.parametrize(
    ("layout", "cases"),
    [
        ({}, [("llama", stop, []) for stop in (2, 3, 4)] + [("llama", 2, ["precision=bf16", *LORA])]),
        ({"dp": 2}, [("llama", 3, ["precision=bf16", "data.eval=0.3", "train.eval_every=2"]), ("llama3", 2, LORA)]),
        full({"tp": 2, "pp": 2, "ep": 2}, [("mixtral", 3, ["moe.aux_loss=0.1", "train.steps=5", "parallel.vpp=2"])]),
    ],
    ids=lambda value: layout_name(value) if isinstance(value, dict) else "",
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(layout, cases, run_in, tiny, tmp_path):
    def runs(name):
        return [
            run_in(f"{name}{number}", *SEVEN, f"model={tiny(family)}", *arguments, **layout)
            for number, (family, _, arguments) in enumerate(cases)
        ]

    stops = [stop for _, stop, _ in cases]
    texts = on_ranks(layout, train_all, runs("broken") + runs("whole"), stops + [None] * len(cases))[0]
    for number, stop in enumerate(stops):
        assert f"stopped by SIGUSR1 at step {stop}" in texts[number]
        assert steps_saved(tmp_path / f"broken{number}") == [stop]
        assert not (tmp_path / f"broken{number}" / "model").exists()
    on_ranks(layout, train_all, runs("broken"))
    for number in range(len(cases)):
        lines, weights = results_of(tmp_path / f"broken{number}")
        assert weights
        assert (lines, weights) == results_of(tmp_path / f"whole{number}")


@pytest.mark.parametrize(
    ("family", "arguments", "layouts"),
    [
        ("llama", [], [{"tp": 2}, {"pp": 2}, {"dp": 2}]),
        full("deepseek_v3", [], [{"tp": 2, "ep": 2}, {"pp": 2, "vpp": 2}, {"cp": 2}]),
        full("qwen2", ["lora.rank=4"], [{"dp": 3}, {"tp": 2}, {"pp": 2}]),
    ],
    ids=["tp-pp-dp", "experts", "lora"],
)
def test_a_run_goes_on_under_other_layouts(family, arguments, layouts, run_in, tiny, tmp_path, record_property):
    arguments = [f"model={tiny(family)}", "train.steps=6", *arguments]
    on_ranks({}, train_all, [run_in("whole", *arguments)])
    for layout, stop in zip(layouts, (2, 4, None), strict=True):
        (text,) = on_ranks(layout, train_all, [run_in("moved", *arguments, **layout)], [stop])[0]
    assert "changed parallel." in text
    found, wanted = (
        np.array([(line["step"], line["loss"], line["grad_norm"]) for line in metrics_of(tmp_path / name)])
        for name in ("moved", "whole")
    )
    start, *ends = (load_file(path / "model.safetensors") for path in (tiny(family), *tmp_path.glob("*/model")))
    weights = max(np.linalg.norm(ends[0][name] - ends[1][name]) / np.linalg.norm(start[name]) for name in start)
    record_property("worst", [float(np.abs(found / wanted - 1).max()), float(weights)])
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    assert weights < 1e-4


def test_a_finished_run_does_nothing_and_takes_more_steps_if_asked(run_in, tmp_path):
    short, longer = run_in("run", "train.steps=2"), run_in("run")
    runs = [short, short, longer, short, run_in("whole")]
    _, again, more, fewer, _ = on_ranks({}, train_all, runs)[0]
    assert "finished at step 2, so nothing was trained" in again
    assert "changed train.steps: 2 -> 4" in more
    assert "error: these settings make 2 steps, but the run has taken 4" in fewer
    assert results_of(tmp_path / "run") == results_of(tmp_path / "whole")
    assert (tmp_path / "run" / "model_step_2" / "model.safetensors").exists()


def test_another_model_data_or_seed_is_refused_by_name_and_changes_nothing(run_in, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    on_ranks({}, train_all, [run_in("run", f"model={model}")], [2])
    other = write_rows(tmp_path / "other.jsonl", sums(9, pairs=True))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in (tmp_path / "run").rglob("*")}

    def refusal(*arguments):
        with pytest.raises(UserError) as raised:
            train(run_in("run", f"model={model}", *arguments))
        return str(raised.value)

    config = tmp_path / "run" / "config.yaml"
    config.write_text(config.read_text().replace("beta: 0.1", "beta: 0.2"))
    with pytest.raises(UserError, match=r"with dpo\.beta: 0\.1 -> 0\.2"):
        train(load_run(str(config)))
    config.write_text(config.read_text().replace("beta: 0.2", "beta: 0.1"))

    before = contents()
    assert "a fork needs a new folder" in refusal(f"checkpoint.start_from={tmp_path / 'run'}")
    for change in ["seed=1", f"model={tiny(seed=1)}", f"data.train={other}", "train.batch_size=2", "lora.rank=2"]:
        assert f"with {change.partition('=')[0]}: " in refusal(change)
    save_tiny(model, "llama", seed=1)
    assert f"model: {model} has changed" in refusal()
    write_rows(tmp_path / "dpo.jsonl", sums(7, pairs=True)[::-1])
    assert f"data.train: {tmp_path / 'dpo.jsonl'} has changed" in refusal()
    assert contents() == before


def test_a_fork_goes_on_from_any_saved_step_and_leaves_its_source_alone(run_in, tmp_path):
    start = f"checkpoint.start_from={tmp_path / 'run' / 'checkpoints' / 'step_1'}"
    runs = [run_in("run", "checkpoint.every=1", "checkpoint.keep=9"), run_in("same", start)]
    runs += [run_in("other", start, "dpo.beta=0.5"), run_in("refused", start, "train.batch_size=2")]
    runs += [run_in("same", start.replace("step_1", "step_2"))]
    *_, other, refused, moved = on_ranks({}, train_all, runs)[0]
    lines, weights = results_of(tmp_path / "run")
    assert results_of(tmp_path / "same") == (lines[1:], weights)
    assert "changed dpo.beta: 0.1 -> 0.5" in other
    assert metrics_of(tmp_path / "other")[0]["margin"] == pytest.approx(5 * lines[1]["margin"])
    assert "error: cannot fork" in refused
    assert "with checkpoint.start_from: " in moved
    assert steps_saved(tmp_path / "same") == [1, 4]
    assert steps_saved(tmp_path / "run") == [1, 2, 3, 4]


def test_the_last_checkpoints_stay_and_so_does_the_best(run_in, tmp_path):
    opposed = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in sums(3, pairs=True)]
    common = [f"data.eval={write_rows(tmp_path / 'eval.jsonl', opposed)}", "train.eval_every=1", "checkpoint.every=1"]
    runs = [
        run_in("lowest", *common, "checkpoint.best=eval/loss"),
        run_in("highest", *common, "checkpoint.best=eval/rejected_reward", "checkpoint.keep=0"),
        run_in("none", "checkpoint.keep=0"),
        run_in("mistyped", *common, "checkpoint.best=eval/los"),
    ]
    assert "the nearest is eval/loss" in on_ranks({}, train_all, [runs[0], *runs], [2] + [None] * 4)[0][-1]
    evals = [line for line in metrics_of(tmp_path / "lowest") if "eval/loss" in line][1:]
    lowest, highest = min(evals, key=lambda e: e["eval/loss"]), max(evals, key=lambda e: e["eval/rejected_reward"])
    assert lowest["step"] == 1
    assert [steps_saved(tmp_path / name) for name in ("lowest", "highest", "none")] == [
        [1, 3, 4],
        [highest["step"]],
        [],
    ]
    assert (tmp_path / "lowest" / "checkpoints" / "best").resolve().name == "step_1"


def test_a_resume_removes_nothing_of_the_users_and_keeps_the_best_without_its_setting(run_in, tiny, tmp_path):
    model, folder = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "run"
    common = [f"model={model}", "data.eval=0.3", "train.eval_every=1", "checkpoint.every=1", "checkpoint.keep=1"]
    on_ranks({}, train_all, [run_in("run", *common, "checkpoint.best=eval/loss", "train.steps=1")])
    shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy" / "model")
    (tmp_path / "copy" / "adapter").mkdir()
    with pytest.raises(UserError, match="the nearest is eval/loss"):
        train(run_in("copy", *common, "checkpoint.best=eval/los"))
    on_ranks({}, while_the_model_moves, run_in("copy", *common))
    assert steps_saved(tmp_path / "copy") == [1, 4]
    assert (tmp_path / "copy" / "checkpoints" / "best").resolve().name == "step_1"
    assert (tmp_path / "copy" / "adapter_earlier").is_dir()
    assert (tmp_path / "copy" / "model" / "tokenizer.json").is_file()


def while_the_model_moves(run):
    said(run, lambda context: context.progress.step == 3 and shutil.rmtree(run.model, ignore_errors=True))


def with_bad_steps(runs, stops, bad):
    from megalign.recipes.sft import Sft

    step, loss, now = Sft.step, Sft.loss, []
    Sft.step = lambda recipe, rows, which: now.append(which.number) or step(recipe, rows, which)

    def spoiled(recipe, out, batch):
        result = loss(recipe, out, batch)
        result.value = result.value * (torch.nan if now[-1] in bad else 1)
        return result

    Sft.loss = spoiled
    return train_all(runs, stops)


def test_a_few_non_finite_steps_are_skipped_and_counted_across_a_resume(run_in, tmp_path):
    def run(name, allowed):
        return run_in(name, f"train.skip_non_finite={allowed}", "train.steps=5", method="sft")

    runs = [run("whole", 2), run("broken", 1), run("broken", 1), run("broken", 2)]
    texts = on_ranks({}, with_bad_steps, runs, [None, 2, None, None], {2, 4})[0]
    assert "error: step 4: the loss is nan" in texts[2]
    assert [line["step"] for line in metrics_of(tmp_path / "whole") if line.get("skipped")] == [2, 4]
    assert results_of(tmp_path / "broken") == results_of(tmp_path / "whole")


def stop_inside_long_passes(whole, broken):
    from megalign import Engine
    from megalign.bridge import export

    export.SHARD_BYTES = 50_000
    forward, save, work = Engine._forward, export.save_file, []
    Engine._forward = lambda engine, groups, *options: work.extend(groups) or forward(engine, groups, *options)
    export.save_file = lambda *args, **options: work.append("shard") or save(*args, **options)
    said(whole)
    needed, texts = len(work), []
    while len(texts) < 30 and (not texts or "stopped" in texts[-1]):
        before = len(work)
        texts.append(said(broken, lambda context, before=before: len(work) > before))
    return needed, len(work) - needed, texts


def test_reference_passes_and_the_export_go_on_where_they_stopped(run_in, tmp_path):
    held_out = write_rows(tmp_path / "eval.jsonl", sums(30, pairs=True)[20:])
    runs = [
        run_in(name, f"data.eval={held_out}", "train.batch_size=1", "train.steps=1") for name in ("whole", "broken")
    ]
    needed, done, texts = on_ranks({}, stop_inside_long_passes, *runs)[0]
    assert done == needed
    assert sum("at step 0" in text for text in texts) == 3
    assert sum("at step 1" in text for text in texts) > 3
    assert results_of(tmp_path / "broken") == results_of(tmp_path / "whole")


def test_a_folder_from_before_checkpoints_is_seen_as_finished(run_in, tiny, tmp_path, capsys):
    run = run_in("run")
    shutil.copytree(tiny(), tmp_path / "run" / "model")
    (tmp_path / "run" / "config.yaml").write_text(
        f"method: dpo\nmodel: {run.model}\ndata: {{train: {run.data.train}}}\ntrain: {{steps: 4, batch_size: 3}}\n"
        "parallel: {tp: 1, pp: 1, dp: 1, sequence: true}\nversions:\n  megalign: 0.1.0\n"
    )
    write_rows(tmp_path / "run" / "metrics.jsonl", [{"step": step, "loss": 0.5} for step in range(1, 5)])
    train(run)
    assert "finished at step 4" in capsys.readouterr().out
    with pytest.raises(UserError, match="kept no checkpoint of its last step"):
        train(run_in("run", "train.steps=5"))
