"""Start the real vLLM and SGLang on the CPU, and run `megalign` beside them."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from tests.online import PROMPTS, REWARDS
from tests.processes import until
from tests.runs import metrics_of

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = REPOSITORY.parent / "shared" / "servers"
ENGINES = ["vllm", "sglang"]
TOKEN, ADMIN_TOKEN = "a-token-of-the-test", "another-token-of-the-test"
TOKENS = {"MEGALIGN_TOKEN": TOKEN, "MEGALIGN_ADMIN_TOKEN": ADMIN_TOKEN}
FLAGS = {
    "vllm": ["--api-key", TOKEN],
    "sglang": ["--api-key", TOKEN, "--admin-api-key", ADMIN_TOKEN, "--sleep-on-idle"],
}


@dataclass(frozen=True)
class RealServer:
    engine: str
    model: Path
    url: str
    log: Path
    process_group: int

    @property
    def keys(self):
        """The settings of a run on this server."""
        transfer = ["rollout.transfer=broadcast"] if self.engine == "sglang" else []
        return [f"rollout.engine={self.engine}", f"rollout.urls={self.url}", *transfer]

    def call(self, method, path, body=None, admin=False):
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN if admin and self.engine == 'sglang' else TOKEN}"}
        reply = httpx2.request(method, self.url + path, json=body, headers=headers, timeout=300, trust_env=False)
        return reply.raise_for_status().json()

    def weight_version(self):
        return self.call("GET", "/weight_info" if self.engine == "vllm" else "/model_info")["weight_version"]


@contextmanager
def serving(installed, engine, model, folder, *flags):
    """Start a server as a user would, with API keys, and yield it once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [SCRIPTS / "serve", installed, engine, model, str(port), *FLAGS[engine], *flags]
    variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
    with (log_path := folder / f"{engine}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True)
    server = RealServer(engine, model, f"http://127.0.0.1:{port}", log_path, process.pid)

    def is_ready():
        assert process.poll() is None, server.log.read_text()[-4000:]
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{server.url}/health", timeout=60, trust_env=False).is_success

    try:
        until(is_ready, pause=2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def customized(installed, name, folder):
    """Return an installation in `folder` whose servers run with the `sitecustomize.py` of the folder `name`."""
    for program in ("vllm/bin/vllm", "sglang/bin/python"):
        path, real = (shlex.quote(str(each)) for each in (Path(__file__).with_name(name), installed / program))
        (script := folder / program).parent.mkdir(parents=True)
        script.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{path} exec {real} "$@"\n')
        script.chmod(0o755)
    return folder


def start_command(installed, engine):
    """Return the words of `rollout.server.command` for the CPU's servers."""
    return [str(SCRIPTS / "serve"), str(installed), engine, "{model}", "{port}"]


def colocated(installed, engine):
    """Return the settings of a run that starts its own server."""
    return [f"rollout.engine={engine}", f"rollout.server.command={json.dumps(start_command(installed, engine))}"]


def grpo(model, output, *more):
    """Return the arguments of `megalign train` for a few short answers a step, whose rewards always differ."""
    data = [f"data.prompts={json.dumps(PROMPTS)}", f"rewards={REWARDS}:checksum", "train.batch_size=2"]
    steps = ["rollout.samples=2", "rollout.max_new_tokens=4", "train.steps=3", "optim.lr=1e-2", "precision=fp32"]
    return ["grpo", f"model={model}", f"output={output}", *data, *steps, *more]


def start_megalign(folder, *arguments, launcher=()):
    """Start `megalign` in a session of its own, with `folder` as its working directory. It logs to `folder`/log."""
    environment = os.environ | TOKENS | {"PYTHONPATH": str(REPOSITORY)}
    with (folder / "log").open("a") as log:
        command = [sys.executable, *launcher, "-m", "megalign", *arguments]
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)


def log_in(folder):
    return (folder / "log").read_text()


def transfer_of(text):
    """Return how a run says that its servers have got the weights."""
    return re.search(r"get the weights by rollout\.transfer=(.*)", text)[1]


def assert_trained_on_policy(output, steps):
    """Every step has to change the weights, so that a server that had missed a refit would show a large gap."""
    lines = [line for line in metrics_of(output) if "loss" in line]
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert min(line["grad_norm"] for line in lines) > 0
    gap = max(line["logprob_gap"] for line in lines)
    print(f"{output.parent.name}/{output.name}: the largest logprob_gap of {steps} steps is {gap:.1e}")
    assert gap < 1e-3
