import pytest
import torch

from megalign import UserError
from megalign.hf.read_architecture import read_architecture
from megalign.modeling.attention import selection
from megalign.modeling.attention.selection import AttentionChoice, choose_attention
from tests.models import tiny_config


@pytest.fixture
def choose(monkeypatch):
    def on_a_gpu(requested="auto", family="qwen3", precision="bf16", cp=1, capability=(9, 0), installed=()):
        monkeypatch.setattr(selection, "CUDA", True)
        monkeypatch.setattr(selection, "find_spec", lambda name: name in installed)
        monkeypatch.setattr(selection, "has_cudnn_attention", lambda: "cudnn" in installed)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return choose_attention(requested, read_architecture(tiny_config(family)), precision, cp)

    return on_a_gpu


def test_auto_takes_the_fastest_kernel_that_computes_the_model(choose):
    assert choose() == choose(installed=["cudnn"]) == AttentionChoice("flex")
    assert choose("flash") == choose(capability=(8, 0)) == AttentionChoice("flex", "flash")
    assert choose(installed=["flash_attn_interface"]) == AttentionChoice("flex", "flash3")
    assert choose(installed=["flash_attn_interface"], capability=(8, 0)) == AttentionChoice("flex", "flash")
    assert choose("cudnn", installed=["cudnn"]) == AttentionChoice("flex", "cudnn")
    assert choose(family="gemma2") == choose(family="gpt_oss") == choose(cp=2) == AttentionChoice("flex")
    assert choose(precision="fp32") == choose(capability=(7, 5)) == choose(family="llama") == AttentionChoice("tiled")


@pytest.mark.parametrize(
    ("requested", "arguments", "reason"),
    [
        ("flash", {"precision": "fp32"}, "it does not run in fp32"),
        ("flash", {"family": "gpt_oss"}, "it has no soft cap and no attention sinks"),
        ("flash", {"cp": 2}, "it does not run under context parallelism"),
        ("cudnn", {"installed": ["cudnn"], "cp": 2}, "it does not run under context parallelism"),
        ("cudnn", {"installed": ["cudnn"], "capability": (8, 0)}, "it needs a Hopper or later GPU"),
        ("cudnn", {}, "it needs nvidia-cudnn-frontend 1.35 or later"),
        ("flex", {"family": "llama"}, "it needs heads that are 16 to 256 wide"),
        ("flex", {"capability": (7, 0)}, "it needs an Ampere or later GPU"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused_with_the_reason(choose, requested, arguments, reason):
    with pytest.raises(UserError, match=f"kernels.attention={requested} cannot run this model here: {reason}"):
        choose(requested, **arguments)
