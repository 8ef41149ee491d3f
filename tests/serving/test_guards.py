"""What workers and their clients refuse, and what a policy worker serves while weights arrive."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from megalign.errors import UserError, WorkerError
from megalign.generation.servers.protocol import GenerateCall
from megalign.generation.settings import Sampling
from megalign.generation.transfer import http_buckets
from megalign.rpc.endpoint import Endpoint, ServerUnavailableError
from megalign.rpc.protocol import flat_tokens
from megalign.rpc.triton_client import call, describe, infer
from megalign.run_context import RunContext
from megalign.serving.settings import KEYS, load_worker
from megalign.serving.start import serve
from tests import reference
from tests.config.test_config import ROOT
from tests.online import online_run
from tests.workers import Served, padded

SECRET = "a-secret-of-the-test"
PROMPT = [0, 5, 9, 33]


def greedy(folder):
    model, tokens = reference.load(folder), list(PROMPT)
    for _ in range(4):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


def test_a_policy_serves_the_old_weights_until_all_the_new_have_arrived_whole(tiny, monkeypatch):
    old, new = tiny("llama3", num_hidden_layers=2), tiny("llama3", num_hidden_layers=2, seed=1)
    monkeypatch.setattr(http_buckets, "BUCKET_BYTES", 30001)
    tensors = load_file(new / "model.safetensors")
    buckets = [(message, content.copy()) for message, content in http_buckets.encode_buckets(tensors.items(), 7)]
    assert len(buckets) > 3
    assert greedy(old) != greedy(new)
    with Served("policy", old, "serve.max_rows=8", dp=2) as worker:
        endpoint = worker.endpoint()

        def served(prompt=PROMPT, **keys):
            message = GenerateCall(**{"sampling": Sampling(temperature=0, max_new_tokens=4), "stops": [0]} | keys)
            reply = call(endpoint, message, **flat_tokens([prompt]))
            return reply["version"], reply["answers"][0][0]["tokens"] if "answers" in reply else None

        def refused(reason, message, content):
            with pytest.raises(WorkerError, match=reason):
                call(endpoint, message, weights=content)

        for message, content in http_buckets.encode_buckets(list(tensors.items())[1:], 6):
            if message.last:
                refused("missing or incomplete", message, content)
            else:
                call(endpoint, message, weights=content)
        refused("no tensor x", *next(http_buckets.encode_buckets([("x", torch.ones(2))], 6)))
        refused("out of order", *buckets[1])
        for message, content in buckets:
            refused("damaged", message, np.append(content[:-1], content[-1:] ^ 1))
            refused("out of order", message.model_copy(update={"version": 8, "bucket": 1}), content)
            assert served() == (0, greedy(old))
            call(endpoint, message, weights=content)
        assert served() == (7, greedy(new))
        assert served(version=6) == (7, None)
        for reason, keys in {
            "outside the model's vocabulary": {"prompt": [257]},
            "takes 1 to 512": {"prompt": [3] * 513},
            "token id 999": {"stops": [999]},
            "serve.max_rows=8": {"sampling": Sampling(samples=9)},
            "over the model's context": {"sampling": Sampling(max_new_tokens=10**9)},
            "numbers must have one": {"numbers": [1, 2]},
        }.items():
            with pytest.raises(WorkerError, match=reason):
                served(**keys)
        for text in (b"{", b'{"call": "train"}', b"[" * 5000):
            with pytest.raises(WorkerError, match="answered 400: call"):
                infer(endpoint, "megalign", {"call": np.array([text], object)})
        assert served() == (7, greedy(new))


def log_batches():
    from megalign.serving.reward import EngineWorker

    rewards = EngineWorker.rewards

    def logged_rewards(worker, requests):
        print("batch", sorted(len(row.tokens) for rows in requests for row in rows), flush=True)
        return rewards(worker, requests)

    EngineWorker.rewards = logged_rewards


def test_requests_of_different_widths_share_a_batch_without_their_padding(tiny):
    keys = ["serve.delay_ms=60000", "serve.preferred_sizes=4"]
    model, requests = tiny(labels=1, num_hidden_layers=2), ([[3] * 9, [4]], [[5] * 2], [[6] * 30])
    with Served("reward", model, *keys, prepare=log_batches) as worker, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(infer, worker.endpoint(), "reward_model", padded(rows)) for rows in requests]
        assert [len(each.result()["rewards"]) for each in calls] == [2, 1, 1]
        assert "batch [1, 2, 9, 30]" in worker.stop()


def stop_slowly():
    from megalign.serving.policy import PolicyWorker

    PolicyWorker.finish = lambda worker: time.sleep(2)


def test_a_request_that_a_stopping_worker_drops_is_worth_another_try(tiny):
    with Served("policy", tiny(), prepare=stop_slowly) as worker, ThreadPoolExecutor() as pool:
        endpoint = worker.endpoint()
        pool.submit(worker.stop)
        with pytest.raises(ServerUnavailableError):
            any(not describe(endpoint) for _ in range(10**5))
    assert worker.error is None


@pytest.mark.full
def test_the_command_asks_for_its_token_shows_it_nowhere_and_leaves_no_process(tiny, monkeypatch):
    command = [sys.executable, "-m", "megalign", "serve", "policy", f"model={tiny()}", "serve.port=0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"MEGALIGN_TOKEN": SECRET}, **options) as process:
        try:
            line = process.stdout.readline()
            assert "serving at http://127.0.0.1:" in line
            url, children = line.split()[-1], psutil.Process(process.pid).children(recursive=True)
            assert not any(SECRET in " ".join(child.cmdline()) for child in children)
            for token in ("", "another"):
                monkeypatch.setenv("MEGALIGN_TOKEN", token)
                with pytest.raises(WorkerError, match="its MEGALIGN_TOKEN"):
                    describe(Endpoint(url, "test", 60, 0, RunContext()))
            monkeypatch.setenv("MEGALIGN_TOKEN", SECRET)
            endpoint = Endpoint(url, "test", 60, 0, RunContext())
            assert describe(endpoint).kind == "policy"
            with pytest.raises(WorkerError, match="restricted"):
                endpoint.post("/v2/repository/index")
        finally:
            process.kill()
        assert SECRET not in line + process.stdout.read()
    deadline = time.monotonic() + 60
    while left := [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def test_a_worker_that_cannot_start_says_why_before_it_listens(tiny, monkeypatch):
    monkeypatch.delenv("MEGALIGN_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for reason, (kind, *arguments) in {
            "set MEGALIGN_TOKEN": ("policy", "serve.host=0.0.0.0", "model=/no/model"),
            "Address already in use": ("policy", f"serve.port={taken.getsockname()[1]}"),
            "is not a reward model": ("reward",),
            "output is required": ("critic",),
            "a policy worker has no key parallel.tp": ("policy", "parallel.tp=2"),
            "at most max_rows": ("reward", "serve.preferred_sizes=4,99999"),
            "no kind of worker": ("actor",),
        }.items():
            with pytest.raises(UserError, match=reason):
                serve(load_worker(kind, [f"model={tiny()}", "serve.port=0", *arguments]))


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("needs rollout.urls", ["rollout.engine=triton"]),
        ("are for servers", ["rollout.max_staleness=1"]),
        ("give a URL such as", ["rollout.engine=vllm", "rollout.urls=127.0.0.1:8000"]),
        ("twice", ["rollout.engine=vllm", "rollout.urls=http://127.0.0.1,http://127.0.0.1/"]),
        ("leave one of them at 1", ["rollout={engine: vllm, urls: 'http://127.0.0.1', temperature: 2, top_p: 0.9}"]),
        (
            "importance",
            ["rollout={engine: sglang, urls: 'http://127.0.0.1', max_staleness: 1}", "ppo.importance_cap=null"],
        ),
        ("no user, password", [f"rewards=http://me:{SECRET}@127.0.0.1"]),
        ("no user, password", [f"ppo.critic.url=http://127.0.0.1?key={SECRET}"]),
        ("serve critic", ["ppo.critic.url=http://127.0.0.1", "ppo.critic.layers=1"]),
    ],
)
def test_a_runs_keys_for_workers_are_checked_at_once(reason, arguments):
    with pytest.raises(UserError, match=reason) as error:
        online_run("ppo", "model", "output", *arguments)
    assert SECRET not in str(error.value)


def test_the_manual_says_which_of_a_runs_keys_a_worker_takes():
    page = (ROOT / "docs" / "workers.md").read_text()
    keys = [key for own in KEYS.values() for key in own if not key.startswith(("serve.", "critic.", "optim."))]
    assert [key for key in keys if f"`{key}`" not in page] == []
