"""Checkpoints that were published quantised are read exactly, and can be written in their format again."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megalign import UserError
from megalign.bridge.export import write_model
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.unused_tensors import carry_unused, find_unused
from megalign.training.export.checkpoint import export_in_source_format
from megalign.training.export.source_format import in_format_of
from tests.quantized import CONFIGS, compressed, quantize_tensors
from tests.reference import distance

EXTRA = "model.layers.4.mlp.up_proj.weight"
"""A tensor that training does not use, like those of a multi-token-prediction layer."""


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def quantized_model(tiny, folder, format):
    with_config(tiny("gpt_oss" if format == "mxfp4" else "mistral"), folder, quantization_config=CONFIGS[format])
    tensors = load_file(folder / "model.safetensors") | {EXTRA: torch.ones(48, 32)}
    suffix = "_proj" if format == "mxfp4" else "_proj.weight"
    stored, values = quantize_tensors(tensors, format, lambda name: name.endswith(suffix))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return stored, values


@pytest.mark.parametrize("format", CONFIGS)
def test_weights_equal_an_independent_unpacking_and_go_back_into_their_format(format, tiny, tmp_path):
    stored, values = quantized_model(tiny, tmp_path / "source", format)
    checkpoint = HfCheckpoint.open(tmp_path / "source").with_weights()
    for name in checkpoint.files:
        torch.testing.assert_close(checkpoint.tensor(name).float(), values[name], rtol=0, atol=0)

    trained = {name: (-0.9 * checkpoint.tensor(name)).bfloat16().contiguous() for name in checkpoint.files}
    files = config_files(checkpoint, torch.bfloat16)
    write_model(tmp_path / "bf16", *carry_unused(trained.items(), files, find_unused(checkpoint), checkpoint))
    config, exported = (
        json.loads((tmp_path / "bf16/config.json").read_text()),
        load_file(tmp_path / "bf16/model.safetensors"),
    )
    assert "quantization_config" not in config
    assert config["dtype"] == "bfloat16"
    assert exported.keys() == values.keys()
    assert torch.equal(exported[EXTRA].bfloat16(), values[EXTRA].bfloat16())

    export_in_source_format(str(tmp_path / "bf16"), tmp_path / "again", str(tmp_path / "source"))
    again = load_file(tmp_path / "again/model.safetensors")
    assert {name: (each.shape, each.dtype) for name, each in again.items() if each.dtype != torch.bfloat16}.items() <= {
        name: (each.shape, each.dtype) for name, each in stored.items()
    }.items()
    assert again.keys() == stored.keys()
    assert all(torch.equal(again[name].float(), stored[name].float()) for name in stored if ".layers.4." in name)
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"] == CONFIGS[format]
    reread = HfCheckpoint.open(tmp_path / "again").with_weights()
    # FP8 keeps three bits of a mantissa, and the 4-bit formats about one.
    limit = 2**-4 if format.startswith("fp8") else 2**-2
    assert max(distance(reread.tensor(name).float(), trained[name].float()) for name in trained) < limit


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(type="int", num_bits=8), "8-bit int"),
        (compressed(type="int", num_bits=4, symmetric=False), "zero points"),
        (CONFIGS["int4"] | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_quantisation_is_refused_by_name_before_any_weight_is_read(quantization, named, tiny, tmp_path):
    folder = with_config(tiny("mistral"), tmp_path / "model", quantization_config=quantization)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=named):
        HfCheckpoint.open(folder)


def test_the_source_format_of_a_model_that_was_not_quantised_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="was not"):
        export_in_source_format(str(tiny("mistral")), tmp_path / "out", str(tiny("mistral")))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_weight_that_training_has_not_changed_keeps_its_bytes(format, tiny, tmp_path):
    stored, _ = quantized_model(tiny, tmp_path / "source", format)
    export_in_source_format(str(tmp_path / "source"), tmp_path / "again", str(tmp_path / "source"))
    again = load_file(tmp_path / "again/model.safetensors")
    assert all(torch.equal(again[name], tensor) for name, tensor in stored.items())


def test_a_multimodal_model_that_was_published_without_its_tower_keeps_its_format(tiny_vision, tmp_path):
    folder = shutil.copytree(tiny_vision("qwen3_vl"), tmp_path / "source")
    stored = {name: each for name, each in load_file(folder / "model.safetensors").items() if "visual" not in name}
    save_file(stored, folder / "model.safetensors")
    model = HfCheckpoint.open(folder).with_weights()
    weights, _ = in_format_of(model, model)
    torch.testing.assert_close(dict(weights), stored, rtol=0, atol=0)


def test_stacked_experts_get_modelopts_scale_and_are_never_read_without_one(tiny, tmp_path):
    folder = with_config(tiny("llama4_text"), tmp_path / "model")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    name, tensors = "model.layers.1.feed_forward.experts.down_proj", load_file(folder / "model.safetensors")
    codes = tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors | {f"{name}_weight_scale": torch.tensor(0.25)}, folder / "model.safetensors")
    assert torch.equal(HfCheckpoint.open(folder).with_weights().tensor(name), codes.float() / 4)
    save_file(tensors | {f"{name}_other_scale": torch.tensor(0.25)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"down_proj.*its scales are not stored"):
        HfCheckpoint.open(folder).with_weights().tensor(name)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(UserError, match="NVFP4_AWQ"):
        HfCheckpoint.open(folder)
