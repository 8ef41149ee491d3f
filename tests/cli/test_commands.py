import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoConfig, AutoTokenizer

from benchmarks.plans import MODELS
from megalign import UserError
from megalign.cli.doctor import doctor
from megalign.cli.main import main
from megalign.cli.train import train
from megalign.platform import signals
from megalign.platform.device import gpu_count
from megalign.platform.kernels import unavailable_reason
from megalign.verify import compare
from tests.models import sums, tiny_tokenizer, write_rows
from tests.online import REWARDS
from tests.ranks import on_ranks
from tests.vision import IMAGE_TOKEN, picture


@pytest.fixture
def arguments(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", sums(4, pairs=True))
    return ["dpo", f"model={tiny()}", "data.train=rows.jsonl", "output=run", "precision=fp32"]


@pytest.fixture
def megalign(monkeypatch, capsys):
    """The program in this process, which has torch and transformers imported already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["megalign", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("train.stepz=3", "the nearest known one is train.steps"),
        ("data.train=absent.jsonl", "cannot read absent.jsonl: No such file"),
        ("data.eval=bad.jsonl", "bad.jsonl, line 1: not JSON"),
        ("model=./absent", "model ./absent was not found"),
        ("model=old", "model old has no config.json"),
        ("reference=./absent", "model ./absent was not found"),
        ("parallel.pp=6", "1 to 5 would do"),
        ("parallel.tp=3", "these would: 1, 2"),
        ("parallel.ep=2", "needs a model with experts"),
        ("parallel.vpp=2", "needs a pipeline"),
        ("moe.aux_loss=0.01", "needs a model with experts"),
        ("lora.alpha=8", "set lora.rank"),
        ("lora={rank: 4, targets: q_prj}", "the nearest is q_proj"),
        ("checkpoint.best=eval/loss", "a metric of data.eval"),
        ("checkpoint.start_from=old", "old is neither a checkpoint nor a run that has one"),
        ("train.time_limit=soon", "such as 90m"),
        ("output=old", "output old belongs to another run (it has metrics.jsonl)"),
        ("output=bad.jsonl", "cannot write to output bad.jsonl"),
        ("output=null", "output is required"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_changes_nothing(mistake, message, megalign, arguments, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "metrics.jsonl").write_text("kept")
    (tmp_path / "bad.jsonl").write_text("{")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    status, _, error = megalign("train", *arguments, mistake)
    assert (status, len(error.splitlines())) == (2, 1)
    assert message in error
    assert contents() == before


def test_an_online_method_that_cannot_run_is_refused_before_weights_load(megalign, arguments, tiny):
    other = shutil.copytree(tiny(), Path("other"))
    tiny_tokenizer(merges=[("a", "b")]).save_pretrained(other)
    for method, mistake, message in [
        ("grpo", "rollout.max_new_tokens=511", "do not fit the model's context of 512 tokens"),
        ("grpo", "rewards=math", "rows.jsonl, line 1: the math reward needs the right answer in 'answer'"),
        ("ppo", "ppo.critic.model=other", "the critic other must have the model's tokenizer"),
        ("ppo", f"ppo.critic.model={tiny(labels=3)}", "score.weight has shape [3, 32]"),
        ("iterative_dpo", "iterative_dpo.first_round=2", "starts from the model in OUTPUT/iteration_1/model"),
    ]:
        status, _, error = megalign("train", method, *arguments[1:], f"rewards={REWARDS}:constant", mistake)
        assert (status, len(error.splitlines()), Path("run").exists()) == (2, 1, False)
        assert message in error


def test_a_name_that_is_not_on_the_hub_is_reported(megalign, arguments, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, error = megalign("train", *arguments, "model=megalign-tests/absent")
    assert (status, len(error.splitlines())) == (2, 1)
    assert "megalign-tests/absent was not found, as a folder or on the hub" in error


def test_inspect_shows_the_scored_tokens(megalign, arguments, tiny):
    status, text, _ = megalign("inspect", *arguments)
    assert status == 0
    assert "<s>[user]What is 0 + 0?</s>[assistant]«It is 0.</s>»" in text
    assert "train: 4 rows of rows.jsonl (preference)" in text

    samples = [json.loads(line) for line in megalign("inspect", *arguments, "--json")[1].splitlines()]
    assert [sample["row"] for sample in samples] == [0, 0, 1, 1, 2, 2, 3, 3]
    scored = [token for token, keep in zip(samples[3]["tokens"], samples[3]["mask"], strict=True) if keep]
    assert AutoTokenizer.from_pretrained(tiny()).decode(scored) == "It is maybe 1!</s>"


def test_inspect_shows_an_image_in_place_of_its_tokens(megalign, arguments, tiny_vision):
    Path("cat.png").write_bytes(picture(1))
    Path("cats.csv").write_text("prompt,chosen,rejected,image\nIs <image> a cat?,Yes,No,cat.png\n")
    arguments = [*arguments, f"model={tiny_vision('gemma3')}", "data.train=cats.csv"]
    text = megalign("inspect", *arguments)[1]
    assert "Is \n\n<start_of_image>[image cat.png: 24 x 16, 16 tokens]<end_of_image>\n\n a cat?" in text
    assert "1 with images" in text

    sample = json.loads(megalign("inspect", *arguments, "--json")[1].splitlines()[0])
    (image,) = sample["images"]
    assert sample["tokens"][image["start"] : image["stop"]] == [IMAGE_TOKEN] * 16
    assert (image["size"], image["path"]) == ([24, 16], str(Path("cat.png").absolute()))
    assert "[image" not in megalign("inspect", *arguments, "data.columns.images=")[1]


def test_any_file_name_prints_in_an_ascii_locale(megalign, arguments, monkeypatch):
    Path("rows.jsonl").rename("é.jsonl")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert megalign("inspect", *arguments, "data.train=é.jsonl")[0] == 0
    assert rb"4 rows of \xe9.jsonl" in sys.stdout.buffer.getvalue()


@pytest.mark.full
def test_verify_prints_a_verdict_and_exits_1_on_a_mismatch(megalign, arguments, monkeypatch):
    command = ["verify", *arguments, "parallel.pp=2", "--layers", "2"]
    status, text, _ = megalign(*command)
    assert (status, text.splitlines()[-1]) == (0, "PASS: this layout matches plain transformers")
    assert text.count("gradient of model.") == 20

    write = compare.write_expected
    monkeypatch.setattr(compare, "write_expected", lambda *arguments: [group[::-1] for group in write(*arguments)])
    status, text, _ = megalign(*command)
    assert (status, text.splitlines()[-1]) == (1, "FAIL: this layout does not match plain transformers")


def doctor_into(path):
    with path.open("w") as sys.stdout:
        doctor()
    sys.stdout = sys.__stdout__


def test_doctor_names_the_versions_and_kernels(tmp_path):
    on_ranks({}, doctor_into, tmp_path / "report")
    report = dict(re.split(r"  +", line, maxsplit=1) for line in (tmp_path / "report").read_text().splitlines())
    assert report["megatron-core"].startswith("0.21")
    assert "Adam" in report["optimizer"]
    works = "works, and matches transformers"
    assert report["all-reduce"] == "works on 1 rank"
    assert report["training step"] == works
    assert (report["kernels.apex"], report["kernels.grouped_gemm"]) == (unavailable_reason("apex") or works, works)
    assert report["status"] == "ready"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize(("command", "status"), [(["--help"], 0), (["train", "dpo", "dpo.bta=1"], 2)])
def test_help_and_a_mistyped_key_wait_for_no_heavy_import(command, status):
    result = python("-X", "importtime", "-m", "megalign", *command)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "megatron"}


def torchrun(*arguments):
    if gpu_count() == 1:
        pytest.skip("needs 2 GPUs, or none")
    return python("-P", Path(__file__).parents[1] / "torchrun.py", "--nproc-per-node=2", "-m", "megalign", *arguments)


@pytest.mark.full
def test_the_same_command_under_torchrun_gives_the_same_run(megalign, arguments, tmp_path):
    command = ["train", *arguments, "train.steps=3", "optim.lr=1e-3"]
    result = torchrun(*command, "output=torchrun")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("tp=1 pp=1 dp=2") == 1
    assert result.stdout.count("kernels: ") == 1
    assert result.stdout.count("tokens/s") == result.stdout.count(" left") == 3
    assert megalign(*command, "parallel.dp=2")[0] == 0
    ours, theirs = ((tmp_path / run / "model" / "model.safetensors").read_bytes() for run in ("run", "torchrun"))
    assert ours == theirs
    status, text, _ = megalign(*command, "parallel.dp=2")
    assert (status, text.count("finished at step 3")) == (0, 1)


def test_under_torchrun_a_mistake_is_shown_once(arguments):
    result = torchrun("train", *arguments, "train.stepz=3")
    assert result.returncode != 0
    assert result.stderr.count("unknown key train.stepz") == 1


def test_plan_needs_only_a_config_and_exits_1_if_nothing_fits(megalign, tmp_path):
    AutoConfig.for_model(**MODELS["Llama 3.1 8B"]).save_pretrained(tmp_path)
    status, text, _ = megalign("plan", "dpo", f"model={tmp_path}", "data.max_length=2048", "--gpus", "16", "--top", "3")
    assert (status, text.count("parallel.dp=")) == (0, 3)
    assert "32 rows of 4,096 tokens" in text
    status, _, error = megalign("plan", "sft", f"model={tmp_path}", "--gpus", "1", "--memory", "24")
    assert status == 1
    assert "no layout fits" in error
    status, _, error = megalign("plan", "sft", f"model={tmp_path}", "parallel.tp=3", "--gpus", "6")
    assert status == 2
    assert "these would: 1, 2, 4, 8" in error


def test_plan_counts_the_generators_whole_model_and_the_critic(megalign, tmp_path):
    AutoConfig.for_model(**MODELS["Llama 3.1 8B"]).save_pretrained(tmp_path)
    common = [f"model={tmp_path}", "data.max_length=256", "parallel={tp: 8, pp: 1, cp: 1}", "--gpus", "8", "--top", "1"]
    lines = (megalign("plan", method, *common)[1].splitlines()[3].split() for method in ("grpo", "ppo"))
    grpo, ppo = ([float(word) for word in line if word.replace(".", "").isdigit()] for line in lines)
    whole = 8.03e9 * 2 / 2**30
    assert (grpo[0], ppo[0]) == pytest.approx((whole / 8, whole / 8), abs=0.06)
    assert grpo[3] > whole
    # The critic has no language-model head. Its weights and optimizer take 14 bytes a parameter on the host, its
    # checkpoint 12 more, and it takes 18 on the GPUs while it trains.
    critic = 7.505e9 / 2**30
    assert ppo[5] - grpo[5] == pytest.approx(26 * critic, rel=0.01)
    assert ppo[3] > 18 * critic / 8


def test_a_launched_rank_that_has_failed_does_not_die_of_a_stop_signal(arguments, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("megalign.training.start.train", mock.Mock(side_effect=UserError("bad data")))
    # This handler stands in for the default one, which would end the process.
    with signals.listening(die := mock.Mock()):
        with pytest.raises(UserError, match="bad data"):
            train(arguments[0], arguments[1:])
        signal.raise_signal(signal.SIGTERM)
        assert signals.received() == signal.SIGTERM
    die.assert_not_called()
