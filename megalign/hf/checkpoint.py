"""A Hugging Face checkpoint, in a folder or on the hub. Everything here works without Megatron."""

import copy
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megalign.data.chat import ChatEncoder
from megalign.data.images.processor import ImageProcessor, processor_template
from megalign.errors import UserError, explain_read_errors
from megalign.hf.architecture import EMBEDDING, LM_HEAD, SCORE_HEAD, Architecture
from megalign.hf.config import is_multimodal, language_model_config, quantization_of
from megalign.hf.families import ALIASES, FAMILIES, VISION_FAMILIES, refusal
from megalign.hf.hub import locate_model, locate_weight_file
from megalign.hf.quantized import VALUES, check_format, dequantized_shape
from megalign.hf.read_architecture import UnsupportedError, read_architecture
from megalign.hf.run_checkpoints import folder_with_weights
from megalign.hf.settings import RewardHead
from megalign.hf.stored import Naming, StoredTensor, group_parts
from megalign.hf.turns import find_turn_ends
from megalign.hf.vision.architecture import VisionArchitecture

CONFIG = "config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json"]
GENERATION_CONFIG = "generation_config.json"
MODELOPT_FILE = "hf_quant_config.json"
REWARD_HEAD_KEY = "megalign_scoring"
"""The key of a reward model's config that holds its `RewardHead`."""
PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")
"""The keys of a config that hold a list with one entry for each layer."""
FINGERPRINT_TENSORS = 64
EMBEDDING_SAMPLE_ROWS = 4096
"""The most rows of an embedding that are read to estimate its mean and standard deviation."""


@dataclass(frozen=True)
class HfCheckpoint:
    """A model's config, tokenizer and weight files, with the changes that a run makes to its head and vocabulary."""

    name: str
    folder: Path
    config: PreTrainedConfig
    """The config of the dequantised language model, without any multimodal model around it."""
    config_text: bytes = field(repr=False)
    """The contents of `config.json`, from which an export's config is made."""
    trust_remote_code: bool = False
    files: dict[str, StoredTensor] = field(default_factory=dict)
    """Where each tensor is stored. It is empty until `with_weights` is called."""
    naming: Naming = field(default_factory=Naming)
    """How the files name the tensors. This too is set by `with_weights`."""
    scalar_head: bool = False
    """Whether the model is given a scalar head, which its files may lack."""
    reward_head: RewardHead | None = None
    """The settings of the scalar head, if this is a reward model."""
    stored_vocabulary: int | None = None
    """The vocabulary size in the weight files, if the config's has been changed by `resized`."""
    added: dict[str, int] = field(default_factory=dict)
    """Tokens that the tokenizer's files lack, with their ids."""
    template: str | dict[str, str] | None = None
    """A chat template that replaces the tokenizer's."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The variables of the chat template, which may decide how a turn ends."""
    learns_to_stop: bool = False
    """Whether training has to be able to teach the tokens that end a turn, even if their rows are untrained."""
    keeps_vision: bool = False
    """Whether a model with a scalar head is exported with its vision tower, rather than as a language model alone."""

    @classmethod
    def open(cls, name: str | os.PathLike[str], trust_remote_code: bool = False, scalar_head: bool = False) -> Self:
        """Find a model and check that it is supported, fetching none of its weights."""
        name = os.fspath(name)
        folder = locate_model(name, trust_remote_code)
        path = folder / CONFIG
        if not path.is_file():
            is_run = (folder / "model" / CONFIG).is_file() or (folder / "checkpoints").is_dir()
            hint = "; of a run, give the folder model or one of the folders in checkpoints" if is_run else ""
            raise UserError(f"model {name} has no {CONFIG}{hint}")
        with explain_read_errors(path):
            text = path.read_bytes()
            stored = json.loads(text)
            if not refusal(model_type := stored.get("model_type")):
                is_plain = model_type in FAMILIES and not quantization_of(stored)
                config = (
                    AutoConfig.from_pretrained(folder, trust_remote_code=False)
                    if is_plain
                    else language_model_config(stored)
                )
                model_type = config.model_type
        if reason := refusal(model_type):
            raise UserError(f"model {name} is not supported: its type is {model_type}, and {reason}")
        if scalar_head and all(
            cls_name.endswith("ForSequenceClassification") for cls_name in config.architectures or []
        ):
            config.architectures = None
        checkpoint = cls(name, folder, config, text, trust_remote_code, scalar_head=scalar_head)
        if checkpoint.is_multimodal and hasattr(config, REWARD_HEAD_KEY):
            checkpoint = replace(checkpoint, keeps_vision=True)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[checkpoint.architecture.model_type]]
        return checkpoint

    @property
    def stored_config(self) -> dict[str, Any]:
        """A new copy of `config.json`, parsed."""
        return dict(json.loads(self.config_text))

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config`, which is empty if the weights are not quantised.

        Some of NVIDIA's releases describe their format only in a file of ModelOpt's.
        """
        path = self.folder / MODELOPT_FILE
        if (settings := quantization_of(self.stored_config)) or not path.is_file():
            return settings
        with explain_read_errors(path):
            return {"quant_method": "modelopt", **json.loads(path.read_bytes())["quantization"]}

    @property
    def is_multimodal(self) -> bool:
        return is_multimodal(self.stored_config)

    @property
    def exports_language_model_alone(self) -> bool:
        """Whether an export drops the multimodal model around a scalar head that has never seen an image."""
        return self.is_multimodal and self.architecture.scalar_head and not self.keeps_vision

    @cached_property
    def vision(self) -> VisionArchitecture | None:
        """The vision tower, or None if the model cannot be given images."""
        with explain_read_errors(self.folder / CONFIG):
            return VisionArchitecture.of(self.stored_config)

    def require_vision(self) -> VisionArchitecture:
        """Return the vision tower, or raise a `UserError` that says why the model cannot be given images."""
        if self.vision:
            return self.vision
        if self.is_multimodal:
            raise UserError(
                f"images are not implemented for model {self.name}, whose type is {self.stored_config['model_type']}; "
                f"they are for {', '.join(VISION_FAMILIES)}"
            )
        raise UserError(f"model {self.name} has no vision tower, so it cannot be given images")

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(self.folder, self.require_vision().image_token)

    def vision_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Read the vision tower's tensors, dequantised. Call `with_weights` first."""
        file_names = self.stored_tensors()
        stored = group_parts(file_names)
        for name, shape in self.require_vision().shapes.items():
            stored_name, _ = self.naming.locate(name)
            if stored_name not in stored:
                raise UserError(f"model {self.name} lacks the tensor {stored_name} of its vision tower")
            parts = {part: (self.fetch(file_names[each]), each) for part, each in stored[stored_name].items()}
            tensor = StoredTensor(parts, self.quantization).read()
            if tensor.shape != shape:
                raise UserError(
                    f"model {self.name}: {stored_name} has shape {list(tensor.shape)}, but config.json makes it "
                    f"{list(shape)}"
                )
            yield name, tensor

    @cached_property
    def architecture(self) -> Architecture:
        with explain_read_errors(self.folder / CONFIG):
            try:
                check_format(self.quantization)
                model = read_architecture(self.config)
                if self.reward_head:
                    return model.with_scalar_head(
                        self.reward_head.pooling, has_lm_head=self.reward_head.trace is not None
                    )
                return model.with_scalar_head() if self.scalar_head else model
            except UnsupportedError as error:
                raise UserError(f"model {self.name} is not supported: {error}") from None

    def first_layers(self, layers: int) -> Self:
        """Return the same model with only its first `layers` layers."""
        config = copy.deepcopy(self.config)
        # Nemotron-H counts its layers by `layers_block_type`.
        if not getattr(config, "layers_block_type", None):
            config.num_hidden_layers = min(layers, config.num_hidden_layers)
        for key in PER_LAYER_KEYS:
            if getattr(config, key, None):
                setattr(config, key, getattr(config, key)[:layers])
        return replace(self, config=config, files={})

    def resized(self, vocabulary: int) -> Self:
        """Return the same model with another vocabulary size."""
        config = copy.deepcopy(self.config)
        stored = self.stored_vocabulary or self.config.vocab_size
        config.vocab_size = vocabulary
        return replace(self, config=config, stored_vocabulary=stored)

    def with_stored_head(self) -> Self:
        """Return the checkpoint with the reward head that its config records, or else with a language-model head.

        Open it with `scalar_head=True` first, since a sequence classifier is refused otherwise.
        """
        reward_head = stored_reward_head(self.config, self.name)
        return replace(self, scalar_head=reward_head is not None, reward_head=reward_head)

    def stop_tokens(self) -> list[int]:
        """Return the ids that end generation: those that end a turn in the chat template, and the declared ones."""
        declared = self.declared_stop_tokens()
        if not (stops := [token for token in self.turn_ends if token not in declared] + declared):
            raise UserError(f"model {self.name} has no stop token: set eos_token_id in {GENERATION_CONFIG}")
        return stops

    def declared_stop_tokens(self) -> list[int]:
        """Return the generation config's `eos_token_id`, or else the model config's. No other setting is read."""
        path = self.folder / GENERATION_CONFIG
        with explain_read_errors(path):
            eos = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
            if eos in (None, []):
                eos = self.config.eos_token_id
            return [int(token) for token in dict.fromkeys(np.atleast_1d(eos).tolist()) if token is not None]

    def has_undeclared_stop_tokens(self) -> bool:
        return not set(self.turn_ends) <= set(self.declared_stop_tokens())

    @cached_property
    def turn_ends(self) -> list[int]:
        """The ids that end an assistant's turn in the chat template. A base model often declares none of them."""
        try:
            tokenizer = self.tokenizer()
        except UserError:
            # An engine or a generator that is given token ids needs no tokenizer.
            return []
        ends = find_turn_ends(ChatEncoder(tokenizer, self.template_kwargs), self.declared_stop_tokens())
        return [token for token in ends if token < self.config.vocab_size]

    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in TOKENIZER_FILES)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not self.has_tokenizer():
            raise UserError(f"model {self.name} has no tokenizer")
        if (self.folder / "tiktoken.model").is_file() and not (self.folder / "tokenizer.json").is_file():
            raise UserError(
                f"model {self.name} has only a tiktoken.model: add a tokenizer.json to a copy of its folder"
            )
        # `transformers` cannot read the config of an alias, and Mistral's own tokenizer class gives no offsets.
        options = {"config": self.config} if self.stored_config["model_type"] in ALIASES else {}
        with explain_read_errors(f"the tokenizer of {self.name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code, mistral_format=False, **options
            )
        tokenizer.chat_template = self.template or tokenizer.chat_template
        if not tokenizer.chat_template and self.is_multimodal:
            tokenizer.chat_template = processor_template(self.folder)
        if self.added:
            tokenizer.add_tokens(list(self.added), special_tokens=True)
        return tokenizer

    def with_weights(self) -> Self:
        """Fetch the weight files that the config needs, and check every tensor's name and shape against it."""
        if (folder := folder_with_weights(self.folder)) != self.folder:
            return replace(self, folder=folder, config_text=(folder / CONFIG).read_bytes()).with_weights()
        file_names = self.stored_tensors()
        stored = group_parts(file_names)
        naming = Naming.find(self.architecture, stored)
        fetch, quantization = cache(self.fetch), self.quantization

        def find(name: str) -> StoredTensor:
            stored_name, expert = naming.locate(name)
            parts = {part: (fetch(file_names[each]), each) for part, each in stored[stored_name].items()}
            return StoredTensor(parts, quantization, expert)

        def is_stored(name: str) -> bool:
            return not stored.get(naming.locate(name)[0], {}).keys().isdisjoint(VALUES)

        model = self
        if self.config.tie_word_embeddings and is_stored(EMBEDDING) and is_stored(LM_HEAD):
            # As in `transformers`, the two are untied if the stored matrices differ, whatever the config says.
            model = replace(self, config=copy.deepcopy(self.config))
            model.config.tie_word_embeddings = torch.equal(find(EMBEDDING).read(), find(LM_HEAD).read())
        shapes = {name: list(shape) for name, shape in model.architecture.shapes.items()}
        for name in {EMBEDDING, LM_HEAD} & shapes.keys():
            shapes[name][0] = self.stored_vocabulary or self.config.vocab_size
        if SCORE_HEAD not in stored:
            shapes.pop(SCORE_HEAD, None)
        if missing := [naming.locate(name)[0] for name in shapes if not is_stored(name)]:
            if any(f"{name.removesuffix('down_proj')}0.down_proj.weight" in stored for name in missing):
                raise UserError(
                    f"model {self.name} stores each expert apart, which is not implemented for its family: use a "
                    "release that stacks them, as the unquantised one does"
                )
            raise UserError(f"model {self.name} lacks {len(missing)} of its tensors, such as {missing[0]}")
        files = {name: find(name) for name in shapes}
        actual = _dequantized_shapes(files)
        if any(
            files[name].expert and actual[name] != naming.stored_shape(shapes[name], files[name].expert)
            for name in files
        ):
            naming = replace(naming, transposed=True)
            files = {name: find(name) for name in shapes}
        for name, tensor in files.items():
            if actual[name] != (expected := naming.stored_shape(shapes[name], tensor.expert)):
                path, stored_name = tensor.values_location
                raise UserError(f"{path}: {stored_name} has shape {actual[name]}, but config.json makes it {expected}")
        loaded = replace(model, files=files, naming=naming)
        # Fill the cached property, since reading the architecture again takes seconds with many experts.
        vars(loaded)["architecture"] = model.architecture
        return loaded

    def as_reference_of(self, model: "HfCheckpoint") -> Self:
        """Return this checkpoint with its weights, after checking that the layers of `model` can run them."""
        reference = self.with_weights()
        if difference := model.architecture.difference(reference.architecture):
            raise UserError(f"reference {self.name} must have the model's architecture, but its {difference}")
        return reference

    def tensor(self, name: str) -> torch.Tensor:
        """Read one tensor by its Hugging Face name, dequantised. Its shape is `architecture.shapes[name]`."""
        stored = self.files[name].read()
        return self._resize_embedding(stored) if self.stored_vocabulary and name in (EMBEDDING, LM_HEAD) else stored

    def _resize_embedding(self, stored: torch.Tensor) -> torch.Tensor:
        """Resize a [stored vocabulary, hidden] matrix to [vocabulary, hidden], and initialise the added tokens' rows.

        A new row is drawn from a normal distribution fitted to the others. If it were their mean, the new token's logit
        could never be the highest.
        """
        rows = torch.zeros(self.config.vocab_size, stored.shape[1], dtype=stored.dtype)
        rows[: len(stored)] = stored[: len(rows)]
        sampled = stored[:: math.ceil(len(stored) / EMBEDDING_SAMPLE_ROWS)].double().numpy()
        for token in self.added.values():
            rows[token] = torch.from_numpy(np.random.default_rng(token).normal(sampled.mean(0), sampled.std(0)))
        return rows

    def fingerprint(self) -> str:
        """Hash a few rows of a sample of the tensors, which tells a model from a retrained copy cheaply at any size."""
        digest = hashlib.sha256()
        for name in sorted(self.files, key=lambda name: hashlib.sha256(name.encode()).digest())[:FINGERPRINT_TENSORS]:
            path, stored_name = (tensor := self.files[name]).values_location
            with explain_read_errors(path), safe_open(path, "pt") as file:
                rows = tensor.read()[:8] if tensor.expert else file.get_slice(stored_name)[:8]
                digest.update(rows.float().numpy().tobytes())
        return digest.hexdigest()

    def stored_tensors(self) -> dict[str, str]:
        """Return the name of the file that holds each stored tensor."""
        if (index := self.folder / WEIGHTS_INDEX).is_file() and not (self.folder / WEIGHTS_FILE).is_file():
            with explain_read_errors(index):
                return dict(json.loads(index.read_text(encoding="utf-8"))["weight_map"])
        path = self.fetch(WEIGHTS_FILE)
        with explain_read_errors(path), safe_open(path, "pt") as file:
            return dict.fromkeys(file.keys(), WEIGHTS_FILE)

    def fetch(self, file: str) -> Path:
        """Return the local path of a weight file, after downloading it if the model is on the hub."""
        if Path(file).name != file:
            raise UserError(f"{self.folder / WEIGHTS_INDEX} names a file outside its folder: {file}")
        return locate_weight_file(self.name, self.folder, file)


def stored_reward_head(config: PreTrainedConfig, name: str) -> RewardHead | None:
    with explain_read_errors(f"{REWARD_HEAD_KEY} in the config of {name}"):
        return RewardHead.model_validate(getattr(config, REWARD_HEAD_KEY)) if hasattr(config, REWARD_HEAD_KEY) else None


def _dequantized_shapes(tensors: Mapping[str, StoredTensor]) -> dict[str, list[int]]:
    """Return the shape in the files of each tensor, or of the stack that holds it. Each file is opened once."""
    names = defaultdict(set)
    for tensor in tensors.values():
        for path, stored_name in tensor.parts.values():
            names[path].add(stored_name)
    shapes: dict[str, list[int]] = {}
    for path, stored_names in sorted(names.items()):
        with explain_read_errors(path), safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in stored_names}
    return {
        name: dequantized_shape({part: shapes[stored_name] for part, (_, stored_name) in tensor.parts.items()})
        for name, tensor in tensors.items()
    }
