"""What the vLLM and SGLang clients share: the checks before the first step, and the meaning of a request."""

import json
import math
import re
import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from megalign.data.images.image import ImageSpan
from megalign.errors import UserError
from megalign.generation.generator import Completion, Request
from megalign.generation.servers.generation_server import Aborted, ContextFullError, GenerationServer
from megalign.generation.servers.images import resolution_flags
from megalign.generation.settings import Sampling
from megalign.generation.stop_strings import cut_at_stop_string
from megalign.generation.transfer.target import INCOMPLETE, RefitTarget
from megalign.hf.checkpoint import CONFIG, HfCheckpoint
from megalign.rpc.endpoint import Endpoint, InputRefusedError, ServerUnavailableError

PROBE_TOKENS = 512
SIZE_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size"),
)
EXPERTS_FLAG = "--enable-return-routed-experts"
NEUTRAL_SAMPLING = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""Values that turn off other sampling features. A parameter left out would take the server's default."""
EXACT_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
"""With these, a server looks for stop strings in the same text as we do."""


@dataclass(frozen=True)
class ServerRequirements:
    """What a run needs from a vLLM or SGLang server."""

    model: HfCheckpoint
    dtype: torch.dtype
    sampling: Sampling
    """The sampling parameters of training."""
    context: int
    """The most tokens that a prompt and its answer have together."""
    context_reason: str
    """Where that number comes from, for an error message."""

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.model.tokenizer()


@dataclass(frozen=True)
class ServerDescription:
    """What a server says about itself."""

    model: str
    context: int
    weight_version: str | None
    dtype: str | None = None
    """The name of a torch dtype or of a quantisation method, if the server reports it."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the served model's `config.json`, as far as they are known."""
    returns_experts: bool = False


class InferenceServer(GenerationServer):
    """The base class of the vLLM and SGLang clients. A `RefitTarget` sends the server its weights."""

    NAME: ClassVar[str]
    VERSION: ClassVar[tuple[int, int]]
    """The release that the client has been tested with."""
    OLDEST_VERSION: ClassVar[tuple[int, int]]
    """The oldest release that a run will refit."""
    CONTEXT_FLAG: ClassVar[str]
    IMAGES_ADVICE: ClassVar[str]
    """What to do about a server that ignores images."""
    MIN_ROOM: ClassVar[int] = 1
    """The server refuses a prompt that leaves fewer tokens of its context than this, however short the answer."""

    def __init__(self, endpoint: Endpoint, requirements: ServerRequirements, target: RefitTarget | None) -> None:
        """`target` is None if the server keeps the weights that it has."""
        super().__init__(endpoint, requirements.model.stop_tokens())
        self.requirements, self.target, self.tokenizer = requirements, target, requirements.tokenizer
        self.context = self.served_context = requirements.context
        self.warnings = set[str]()

    @abstractmethod
    def describe(self) -> ServerDescription:
        """Ask the server about itself. Raise `UserError` if it was started without a flag that the run needs."""

    @abstractmethod
    def sample(
        self, prompt: list[int], sampling: Sampling, seed: int, images: Sequence[ImageSpan] = ()
    ) -> list[Completion]:
        """Return the server's `sampling.samples` answers to a prompt."""

    @abstractmethod
    def sleep(self, keep_weights: bool) -> None:
        """Make the server free its GPU memory. With `keep_weights`, it moves its weights to host memory."""

    @abstractmethod
    def wake(self) -> None:
        """Make the server take its GPU memory back. This does nothing if it is awake."""

    def check(self) -> None:
        description = self.describe()
        if self.target:
            self._check_model(description)
        self._check_tokenizer(description)
        self._check_context(description)
        if self.target:
            if self.requirements.sampling.router_replay and not description.returns_experts:
                raise UserError(f"for rollout.router_replay, start {self.endpoint.url} with {EXPERTS_FLAG}")
            self._check_precision(description)
            # A run that was killed during a refit has left the server paused.
            self.target.resume()
        elif description.weight_version == INCOMPLETE:
            raise UserError(
                f"a run was interrupted while it sent weights to {self.endpoint.url}, which may now have parts of two "
                "models: restart that server, or add --refit"
            )

    def generate(self, request: Request) -> list[Completion]:
        sampling, room = request.sampling, self.context - len(request.prompt)
        if room < 1 or self.served_context - len(request.prompt) < self.MIN_ROOM:
            raise ContextFullError(
                f"{self.endpoint.url} has a context of {self.context} tokens, and a prompt has {len(request.prompt)}"
            )
        # Greedy answers are all the same, and vLLM refuses to generate more than one.
        copies = sampling.samples if sampling.temperature == 0 else 1
        changes = {"samples": sampling.samples // copies, "max_new_tokens": min(sampling.max_new_tokens, room)}
        # Without refits there is no training, which alone needs the experts.
        changes["router_replay"] = sampling.router_replay and self.target is not None
        # The length is a part of the key, because NumPy ignores zeros at the end of one.
        seed = int(np.random.default_rng([len(request.seed), *request.seed]).integers(2**62))
        answers = self.sample(request.prompt, sampling.model_copy(update=changes), seed, request.images)
        return [cut_at_stop_string(answer, sampling.stop, self.tokenizer) for answer in answers] * copies

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @property
    def adapter(self) -> str | None:
        """The name of the LoRA adapter that a request has to ask for, if the last refit has loaded one."""
        return self.target.adapter if self.target else None

    def check_version(self, version: str) -> None:
        """Warn of a release that has not been tested. Refuse to refit one so old that its routes may differ."""
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        server, tested = f"{self.endpoint.url} runs {self.NAME} {version}", ".".join(map(str, self.VERSION))
        # A build from source may be numbered 0.0 or 0.1, whatever its age.
        if self.target and release < self.OLDEST_VERSION and "dev" not in version:
            raise UserError(f"{server}, but a refit needs {'.'.join(map(str, self.OLDEST_VERSION))} or later")
        if release != self.VERSION:
            self.warn_once(f"{server}, and megalign has been tested with {tested}")

    def warn_once(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.add(text)
            self.endpoint.context.print(f"warning: {text}")

    def shared_parameters(self, sampling: Sampling) -> dict[str, Any]:
        """Return the sampling parameters that have the same names in vLLM and SGLang."""
        parameters = {"n": sampling.samples, "temperature": sampling.temperature, "top_p": sampling.top_p}
        return (
            NEUTRAL_SAMPLING | EXACT_TEXT | parameters | {"top_k": sampling.top_k or -1, "stop_token_ids": self.stops}
        )

    def check_prompt(self, prompt: list[int], images: Sequence[ImageSpan], served: list[int] | None) -> None:
        """Refuse answers unless `served`, the prompt in which the server has expanded the images, is exactly ours."""
        if served == prompt:
            return
        processor, served = self.requirements.model.image_processor, served or []
        ours, theirs = (each.count(processor.image_token) for each in (prompt, served))
        if ours != sum(processor.layout(span.image).tokens for span in images):
            advice = "it cannot be given a prompt in which the model has written an image token of its own"
        elif theirs <= len(images):
            advice = f"it has ignored them. {self.IMAGES_ADVICE}"
        elif ours != theirs and (flags := resolution_flags(self.NAME.lower(), processor, images[0].image.max_tokens)):
            advice = f"for data.max_image_tokens, start it with {shlex.join(*flags.items())}"
        else:
            advice = f"its processor must have the settings of the one in {processor.folder}"
        raise InputRefusedError(
            f"{self.endpoint.url} has made other tokens of a prompt with images ({len(served)} with {theirs} image "
            f"tokens, instead of {len(prompt)} with {ours}): {advice}"
        )

    def with_experts(self, answer: Completion, prompt: list[int], experts: NDArray[np.integer]) -> Completion:
        """Attach the routed `experts` [tokens, layers, experts per token]. Dense layers may have rows too."""
        sparse = [layer.sparse for layer in self.requirements.model.architecture.layers]
        length = len(prompt) + len(answer.tokens) - 1
        if answer.tokens and len(experts) >= length:
            experts = experts[:length] if experts.shape[1] == sum(sparse) else experts[:length, sparse]
            return replace(answer, experts=experts.astype(np.int16))
        if isinstance(answer, Aborted):
            return Aborted([], [], "length", [])
        raise ValueError(f"it has given the routed experts of {len(experts)} tokens, not of {length}")

    def completion(
        self, tokens: list[int], logprobs: list[float], finish: Any, spans: list[dict[str, Any]] | None
    ) -> Completion:
        """Check and convert the parts of one answer. Each of its `spans` gives the weight version of some tokens."""
        if finish not in ("stop", "length", "abort"):
            raise ServerUnavailableError(f"{self.endpoint.url} ended an answer with {finish!r}")
        if not all(0 <= token < self.requirements.model.config.vocab_size for token in tokens):
            raise ValueError("an answer has an id outside the vocabulary")
        versions = [
            self.parse_version(span["version"]) for span in spans or [] for _ in tokens[span["start"] : span["end"]]
        ]
        kind, finish = (Aborted, "length") if finish == "abort" else (Completion, finish)
        return kind(list(map(int, tokens)), list(map(float, logprobs)), finish, versions)

    def _check_model(self, description: ServerDescription) -> None:
        """Refuse a server whose model cannot take the run's weights. Its current weights do not matter."""
        model = self.requirements.model
        ours = _model_sizes(model.stored_config) | {"vocab_size": model.config.vocab_size}
        served = _model_sizes(description.config)
        if "hidden_size" not in served and description.model != model.name:
            self.warn_once(
                f"{self.endpoint.url} serves {description.model}, whose config.json is not on this machine. Unless it "
                f"has the sizes of {model.name}, the first refit will fail"
            )
        for key, theirs in served.items():
            if ours.get(key, theirs) != theirs:
                raise UserError(
                    f"{self.endpoint.url} serves {description.model}, whose {key} is {theirs}, but the run trains "
                    f"{model.name}, whose {key} is {ours[key]}"
                )

    def _check_tokenizer(self, description: ServerDescription) -> None:
        """Have the server tokenise a text that is made of tokens from the whole vocabulary."""
        tokenizer, model = self.tokenizer, self.requirements.model
        stride = math.ceil(len(tokenizer) / PROBE_TOKENS)
        text = self.decode([*range(0, len(tokenizer), stride), *model.added.values(), *self.stops])
        ours = tokenizer.encode(text, add_special_tokens=False)
        theirs = self.endpoint.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        if theirs != ours:
            at = next(index for index in range(len(ours) + 1) if theirs[index : index + 1] != ours[index : index + 1])
            raise UserError(
                f"{self.endpoint.url} has the tokenizer of {description.model}, but the run needs that of "
                f"{model.name}: they encode {self.decode(ours[at : at + 3])!r} as {theirs[at : at + 3]} and "
                f"{ours[at : at + 3]}"
            )

    def _check_context(self, description: ServerDescription) -> None:
        needed = self.requirements
        if description.context < needed.context:
            raise UserError(
                f"{self.endpoint.url} has a context of {description.context} tokens, but the run needs "
                f"{needed.context} ({needed.context_reason}): raise the server's {self.CONTEXT_FLAG}"
            )
        self.served_context = description.context
        self.context = min(description.context, needed.model.config.max_position_embeddings)

    def _check_precision(self, description: ServerDescription) -> None:
        ours = str(self.requirements.dtype).removeprefix("torch.")
        if description.dtype not in (None, ours):
            self.warn_once(
                f"{self.endpoint.url} computes in {description.dtype}, and the trainer in {ours}. Their log-probs will "
                "differ, so you may have to raise rollout.max_gap"
            )


def local_config(model: str) -> dict[str, Any]:
    """Return a served model's parsed `config.json`, if this machine has it in a folder or in the hub's cache.

    Neither server has a route that gives its model's sizes.
    """
    with suppress(OSError, ValueError, TypeError):
        # A relative path is left alone, because it depends on the server's working directory.
        path = Path(model, CONFIG) if Path(model).is_absolute() else try_to_load_from_cache(model, CONFIG)
        if isinstance(path, str | Path) and Path(path).is_file():
            return dict(json.loads(Path(path).read_bytes()))
    return {}


def _model_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a parsed `config.json` that tell one model from another."""
    keys = {**config, **(config.get("text_config") or {}), "model_type": config.get("model_type")}
    return {key: keys[key] for key in SIZE_KEYS if keys.get(key)}
