"""Tests of `submit`, up to the script that it renders. tests/slurm runs such scripts on a real SLURM."""

import os
import subprocess
import sys
from pathlib import Path
from shutil import which

import pytest
import yaml

from megalign import UserError
from megalign.cli.submit import submit
from megalign.cluster.allocation import Allocation
from megalign.cluster.quoting import for_bash
from megalign.cluster.script import render
from megalign.config.cluster import Slurm
from megalign.config.loading import dump_run, load_run, read_user_settings
from megalign.serving.settings import load_worker
from tests.models import sums, write_rows

AWKWARD = ["a b", "it's", '"q"', "$HOME", "`id`", "$(id)", "100%j", "a\nb", "a\\", "~", "a,b", "\u2018é\u2019", "", "*"]
PPO = ["model=m", "data.prompts=[a]", "output=run", "rewards=[math, runs/rm/model]"]
WORKERS = [f"workers.{name}.nodes=1" for name in ("reward", "critic", "policy")]


def allocated(*arguments, source="ppo", nodes=2):
    return Allocation.from_settings(read_user_settings(source, [*(PPO if source == "ppo" else []), *arguments]), nodes)


@pytest.fixture
def dry_run(tiny, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", sums(3))

    def script(*arguments, after=None):
        common = [f"model={tiny()}", f"data.train={rows}", f"output={tmp_path / 'run'}"]
        submit("sft", 2, [*common, *arguments], dry_run=True, after=after)
        return capsys.readouterr().out

    return script


def test_a_dry_run_prints_the_script_alone_and_accepts_what_needs_the_jobs_gpus(dry_run, tmp_path):
    script = dry_run("precision=fp8", "kernels.apex=true", "parallel.tp=2", "slurm.time=90m", "slurm.account=a b")
    assert script.startswith("#!/bin/bash\n")
    for option in ("--nodes=2", "--gpus-per-node=8", "--time=1:30:00", '--account="a b"', "--signal=B:USR1@600"):
        assert f"\n#SBATCH {option}\n" in script
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parallel.pp=3"], "must divide 16"),
        (["parallel.tp=8"], "parallel.tp=8 does not divide this model"),
        (["data.train=absent.jsonl"], "cannot read absent.jsonl"),
        (["model=runs/sft/model"], "no such folder"),
        (["precision=fp8", "slurm.gpus_per_node=0"], "precision=fp8 needs a GPU"),
        (["slurm.time=soon"], "slurm.time=soon"),
        (["slurm.time=5", "slurm.warning=300"], "must be less than time"),
        (["slurm.partition=a\n#SBATCH --hold"], "cannot hold a line break"),
        (["slurm.extra=-C h100"], "not of the form --option"),
        (["slurm.extra=--qos=high --signal=TERM"], "use slurm.warning"),
        (["slurm.image=x", "output=/a,b"], "cannot mount '/a,b'"),
        (["workers.critic.nodes=1"], "sft has no critic"),
        (["workers.reward.parallel.tp=2"], "workers.reward.nodes is required"),
        (["workers.judge.nodes=1"], "unknown key workers.judge.nodes"),
    ],
)
def test_a_mistake_is_refused_on_the_login_node(dry_run, arguments, message):
    with pytest.raises(UserError, match=message):
        dry_run(*arguments)


def test_after_a_job_a_model_may_be_absent_and_is_checked_by_the_one_that_it_starts_from(dry_run, tiny, tmp_path):
    model = f"model={tmp_path}/first/model"
    assert "--dependency=afterok:7:8\n" in dry_run(model, "parallel.tp=8", after="7,8")
    with pytest.raises(UserError, match=r"absent\.jsonl"):
        dry_run(model, "data.train=absent.jsonl", after="7")
    with pytest.raises(UserError, match="--after takes a job's number"):
        dry_run(model, after="7\n")
    (folder := tmp_path / "first" / "slurm").mkdir(parents=True)
    (folder / "settings.yaml").write_text(f"{{method: sft, model: {tiny()}}}")
    with pytest.raises(UserError, match=r"parallel\.tp=8 does not divide"):
        dry_run(model, "parallel.tp=8", after="7")


@pytest.mark.parametrize(
    ("time", "minutes"), [("240", 240), ("1.5h", 90), ("4:00:00", 240), ("10:30", 11), ("1-2", 1560), ("1-0:30", 1470)]
)
def test_a_time_means_what_it_does_to_slurm_in_a_file_too(time, minutes, tmp_path):
    (tmp_path / "run.yaml").write_text(f"method: sft\nmodel: m\nslurm:\n  time: {time}\n")
    assert load_run(str(tmp_path / "run.yaml"), needs_data=False).slurm.minutes == minutes == Slurm(time=time).minutes


def test_cpu_ranks_are_the_fewest_that_fill_the_nodes_evenly():
    layouts = [], ["parallel.pp=3"], ["parallel.dp=4"]
    assert [allocated("slurm.gpus_per_node=0", *each).training.tasks_per_node for each in layouts] == [1, 3, 2]


def test_workers_take_over_the_runs_models_and_a_runs_own_config_gives_the_same_job(tmp_path):
    keys = "ppo.critic={model: c, layers: 2}", "lora.rank=4", "data.template_kwargs.think=false", "seed=3"
    allocation = allocated(*WORKERS, *keys, "workers.reward.parallel.tp=2")
    assert allocation.nodes == 5
    keys = {worker.name: worker.key for worker in allocation.workers}
    assert keys == {"reward": "rewards.1.source", "critic": "ppo.critic.url", "policy": "rollout.urls"}
    served = {worker.name: load_worker(worker.program, worker.arguments) for worker in allocation.workers}
    assert (served["reward"].run.model, served["reward"].run.parallel.tp) == ("runs/rm/model", 2)
    critic = served["critic"]
    assert (critic.run.model, critic.critic.layers, critic.run.lora.rank, critic.run.seed) == ("c", 2, 4, 3)
    assert served["policy"].run.data.template_kwargs == {"think": False}
    assert [reward.title for reward in allocation.run.rewards] == ["math", "model"]

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dump_run(allocation.run)))
    assert allocated(source=str(tmp_path / "config.yaml")).workers == allocation.workers


def test_containers_see_what_the_run_uses_and_servers_have_their_own_image(tmp_path, monkeypatch):
    for name in ("work", "data"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    keys = f"data.eval={tmp_path}/data/eval.jsonl", "slurm.image=own.sqsh", "slurm.mounts=/a,/b:/c:ro"
    script = render(allocated(*keys, *WORKERS, "rollout.engine=vllm", "workers.policy.image=vllm.sif"))
    assert script.count("--container-image=own.sqsh") == 3
    assert f"{tmp_path}/data:{tmp_path}/data,{tmp_path}/work:{tmp_path}/work,/a:/a,/b:/c:ro" in script
    assert "each 1 8 apptainer exec --nv --bind " in script
    assert " python -m megalign train " in script


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_a_container_sees_an_environment_or_an_agent_outside_the_working_directory(kind, tmp_path, monkeypatch):
    for name in ("work", "code"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    script = render(allocated("slurm.image=own.sqsh", f"rollout.{kind}={tmp_path}/code/task.py:Task"))
    assert f"{tmp_path}/code:{tmp_path}/code," in script


def test_a_container_sees_a_datasets_cache_that_lies_apart(tmp_path, monkeypatch):
    for name in ("work", "datasets"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HF_DATASETS_CACHE", cache := str(tmp_path / "datasets"))
    script = render(allocated("slurm.image=own.sqsh"))
    assert f"{cache}:{cache}" in script
    assert f"HF_DATASETS_CACHE={cache}" in script


@pytest.mark.parametrize(("top_p", "mode"), [(1, "processed_logprobs"), (0.9, "raw_logprobs")])
def test_vllm_gets_the_mode_that_the_sampling_needs(top_p, mode):
    servers = "workers.policy={nodes: 2, parallel: {tp: 4}}", "rollout.engine=vllm"
    (worker,) = allocated(*servers, f"rollout.top_p={top_p}").workers
    command = " ".join(worker.arguments)
    assert (worker.tasks, command.partition(" --")[0]) == (4, "env VLLM_SERVER_DEV_MODE=1 vllm serve m")
    assert f"--tensor-parallel-size 4 --logprobs-mode {mode}" in command


def test_colocated_servers_take_no_nodes_and_no_server_may_be_opened_to_the_network():
    assert allocated("rollout.engine=sglang", "rollout.server.tp=4").workers == []
    with pytest.raises(UserError, match=r"rollout\.server\.tp=3 does not divide slurm\.gpus_per_node=8"):
        allocated("rollout.engine=sglang", "rollout.server.tp=3")
    with pytest.raises(UserError, match=r"workers\.policy\.args: leave out --host"):
        allocated("rollout.engine=vllm", "workers.policy={nodes: 1, args: [--host, 127.0.0.2]}")


def test_bash_reads_any_text_back():
    words = [*AWKWARD, os.fsdecode(b"\xff1")]
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {' '.join(map(for_bash, words))}"])
    assert os.fsdecode(printed).split("\0")[:-1] == words


@pytest.mark.parametrize("arguments", [[], [*WORKERS, "rollout.engine=sglang", "slurm.image=a b"]])
def test_scripts_pass_shellcheck_and_hold_no_token(arguments, monkeypatch):
    monkeypatch.setenv("MEGALIGN_TOKEN", "s3cret")
    script = render(allocated(*arguments, f"output={''.join(AWKWARD).replace(',', '')}"))
    assert "s3cret" not in script
    shellcheck = which("shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    done = subprocess.run([shellcheck, "-"], input=script, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
