"""A real server with LoRA turned on gets the adapter alone."""

import pytest

from tests.servers.real import ENGINES, assert_trained_on_policy, customized, grpo, serving, transfer_of
from tests.servers.test_training import train

LORA_FLAGS = {
    "vllm": ["--enable-lora", "--max-lora-rank", "8"],
    "sglang": [
        *("--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all"),
        *("--lora-backend", "torch_native", "--context-length", "1024"),
    ],
}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_lora_run_sends_the_base_weights_once_and_then_only_its_adapter(
    engine, installed, small, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    if engine == "sglang":
        installed = customized(installed, "unpinned", tmp_path)
    # On a CPU, SGLang pads the MLP to a multiple of 32, but not its adapter.
    model, other = small(intermediate_size=64), small(intermediate_size=64, seed=1)
    # The server starts from other weights, so the gap is small only if it has got the run's base weights too.
    with serving(installed, engine, other, tmp_path, *LORA_FLAGS[engine]) as server:
        lora = ["lora.rank=4", "lora.train_stop_tokens=false", "rollout.retries=0"]
        (text,) = train({"pp": 2}, grpo(model, tmp_path / "run", *server.keys, *lora))
    assert transfer_of(text).endswith(", and from now on only the LoRA adapter")
    assert_trained_on_policy(tmp_path / "run", 3)
