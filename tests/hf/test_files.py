"""An export keeps the source's files. The references are the source itself and plain `transformers`."""

import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from megalign import UserError
from megalign.bridge.export import write_files
from megalign.hf import files
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.heads import with_head
from megalign.hf.unused_tensors import carry_unused, find_unused, with_unused_listed
from megalign.hf.vocabulary import with_template
from tests.hf.test_vocabulary import CHATML
from tests.models import EOS, TEMPLATE, VOCABULARY

KEPT = ["LICENSE", "README.md", "tokenizer.model", "params.json"]
LEFT_OUT = ["pytorch_model.bin", "pytorch_model.bin.index.json", "optimizer.pt", "modeling_x.py"]
MTP = {
    "model.layers.4.eh_proj.weight": torch.arange(6.0).view(2, 3),
    "model.layers.4.embed_tokens.weight": torch.ones(VOCABULARY, 2),
}


def edit(path, *removed, **changes):
    stored = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(stored | changes))


def as_published(model, folder):
    """Copy a tiny model into the format that `transformers` 4 writes, with the other files that a repository has."""
    shutil.copytree(model, folder)
    edit(folder / "config.json", "rope_parameters", "dtype", rope_theta=777.0, torch_dtype="float32")
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE)
    (folder / "chat_template.jinja").unlink()
    for name in KEPT + LEFT_OUT:
        (folder / name).write_text(f'"{name}"')
    return folder


def with_mtp(model, folder):
    as_published(model, folder)
    edit(folder / "config.json", num_nextn_predict_layers=1)
    save_file(load_file(folder / "model.safetensors") | MTP, folder / "model.safetensors", {"format": "pt"})
    return folder


def difference(exported, folder, name):
    before, after = json.loads((folder / name).read_bytes()), json.loads(exported[name])
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


@pytest.fixture
def source(tiny, tmp_path):
    return as_published(tiny(), tmp_path / "source")


def test_an_export_has_the_sources_files_byte_for_byte_but_no_weights_code_or_links(source, tmp_path, monkeypatch):
    checkpoint = HfCheckpoint.open(source)
    expected = [*KEPT, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    (tmp_path / "private").write_text("not the model's")
    (source / "notes.txt").symlink_to(tmp_path / "private")
    (source / "megalign_quantization.json").write_text("{}")
    (source / "rows.jsonl").write_text("x" * 200)
    monkeypatch.setattr(files, "MAX_OTHER_BYTES", 200)
    assert config_files(checkpoint, torch.float32) == {name: (source / name).read_bytes() for name in expected}


def test_code_and_the_key_that_names_it_are_kept_only_if_it_is_trusted(source):
    edit(source / "config.json", auto_map={"AutoModel": "modeling_x.Model"})
    trusted, other = (config_files(HfCheckpoint.open(source, trust), torch.float32) for trust in (True, False))
    assert trusted.keys() - other.keys() == {"modeling_x.py"}
    assert [difference(each, source, "config.json") for each in (trusted, other)] == [{}, {"auto_map": None}]


def test_only_the_keys_that_the_run_changed_differ(source, tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    exported = config_files(with_template(HfCheckpoint.open(source), str(tmp_path / "chat.jinja"), {}), torch.bfloat16)
    assert difference(exported, source, "config.json") == {"vocab_size": VOCABULARY + 2, "torch_dtype": "bfloat16"}
    assert difference(exported, source, "tokenizer.json").keys() == {"added_tokens"}
    assert difference(exported, source, "tokenizer_config.json").keys() == {"chat_template", "added_tokens_decoder"}
    write_files(tmp_path / "export", exported)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.chat_template == json.loads(exported["tokenizer_config.json"])["chat_template"] == CHATML
    assert tokenizer.encode("<|im_end|></s><|im_start|>")[1:] == [VOCABULARY + 1, EOS, VOCABULARY]


def test_a_reward_models_config_keeps_the_sources_format(source, tmp_path):
    checkpoint = with_head(HfCheckpoint.open(source, scalar_head=True), "reward", "mean")
    exported = config_files(checkpoint, torch.float32)
    assert difference(exported, source, "config.json").keys() == {
        "architectures",
        "id2label",
        "label2id",
        "megalign_scoring",
    }
    write_files(tmp_path / "export", exported)
    assert AutoConfig.from_pretrained(tmp_path / "export").num_labels == 1


@pytest.mark.parametrize("online", [True, False])
def test_a_hub_models_licence_is_fetched_but_not_required(online, source, tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)

    def download(name, allow_patterns, local_files_only=False):
        wanted = list(filter_repo_objects([path.name for path in source.iterdir()], allow_patterns=allow_patterns))
        if not online and "LICENSE" in wanted:
            raise LocalEntryNotFoundError("the snapshot is incomplete")
        for file in wanted:
            (snapshot / file).symlink_to(source / file)
        return snapshot

    with mock.patch("megalign.hf.hub.snapshot_download", download):
        exported = config_files(HfCheckpoint.open("someone/model"), torch.float32)
    assert exported.keys() & {*KEPT, *LEFT_OUT} == (set(KEPT) if online else {"tokenizer.model", "params.json"})


def test_unused_tensors_grow_with_the_vocabulary_or_else_leave_the_config(tiny, tmp_path, capsys):
    source = with_mtp(tiny("llama3"), tmp_path / "source")
    checkpoint = HfCheckpoint.open(source).resized(VOCABULARY + 3).with_weights()
    unused = find_unused(checkpoint)
    description = with_unused_listed(config_files(checkpoint, torch.float32), unused)
    tensors, exported = carry_unused([], description, unused)
    grown = torch.cat([torch.ones(VOCABULARY, 2), torch.zeros(3, 2)])
    torch.testing.assert_close(dict(tensors), MTP | {"model.layers.4.embed_tokens.weight": grown})
    assert (json.loads(exported["config.json"])["num_nextn_predict_layers"], capsys.readouterr().out) == (1, "")

    shutil.rmtree(source)
    tensors, exported = carry_unused([], description, unused)
    assert (list(tensors), json.loads(exported["config.json"])["num_nextn_predict_layers"]) == ([], 0)
    assert "lacks 2 of its tensors, such as model.layers.4.eh_proj.weight" in capsys.readouterr().out


def test_a_runs_folder_given_as_a_model_says_which_folder_to_give(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(UserError, match="one of the folders in checkpoints"):
        HfCheckpoint.open(tmp_path)
