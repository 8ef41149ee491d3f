"""The reward worker, and its base class, which the critic worker shares so that it can serve rewards too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.settings import Lora, Parallel
from megalign.data.chat import ChatEncoder, EncodedChat
from megalign.data.images.image import ImageSpan
from megalign.data.images.loading import ImageLoader
from megalign.data.images.parts import Part, image_parts, map_chat_images
from megalign.data.sample import Sample
from megalign.engine.settings import Optim
from megalign.errors import UserError, first_line
from megalign.hf.architecture import SCORE_HEAD
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.settings import RewardHead
from megalign.rewards.classifier import encode
from megalign.rewards.vision_classifier import encode_with_images
from megalign.rpc.protocol import CHATS, ChatToScore, split_rows
from megalign.serving.requests import TEXT_OR_TOKENS, RequestReader, parse_json, single_column
from megalign.serving.settings import WorkerSettings
from megalign.serving.triton_server import Arrays, TensorSpec
from megalign.serving.worker import Route, Worker
from megalign.training.build import build_engine

REWARDS = {"rewards": TensorSpec(np.float32, (1,))}
_CHAT = TypeAdapter(ChatToScore)


def unscored_sample(tokens: ArrayLike, images: Sequence[ImageSpan] = ()) -> Sample:
    """Return the sample from which a reward model computes the score of `tokens`, [length]."""
    return Sample(tokens, np.zeros(np.shape(tokens)), images=images)


class EngineWorker(Worker):
    """A worker whose models run on an `Engine`. It serves rewards if it has a `reward_spec`."""

    reward_spec: ModelSpec | None = None

    def model_spec(self, model: HfCheckpoint, lora: Lora, other_model_has_experts: bool = False) -> ModelSpec:
        run = self.settings.run
        spec = ModelSpec(model, self.parallel, run.precision, run.train.recompute, lora, run.kernels, run.seed)
        return replace(spec, other_model_has_experts=other_model_has_experts).checked().with_weights()

    def open_reward_model(self, name: str) -> HfCheckpoint:
        """Open a reward model's checkpoint, and refuse one that needs tools."""
        model = HfCheckpoint.open(name, self.settings.run.trust_remote_code, scalar_head=True)
        reward_head = model.with_stored_head().reward_head or RewardHead()
        if reward_head.trace:
            raise UserError(f"{name} writes a trace with tools, which a worker does not: give the run rewards={name}")
        return replace(model, reward_head=reward_head)

    def set_reward_model(self, model: HfCheckpoint, other_model_has_experts: bool = False) -> None:
        """Check that the model has a score head and a tokenizer, and make it the one that `load` builds."""
        self.reward_spec = self.model_spec(model, Lora(), other_model_has_experts)
        if SCORE_HEAD not in self.reward_spec.checkpoint.files:
            raise UserError(f"model {model.name} is not a reward model: it has no {SCORE_HEAD}")
        model.tokenizer()

    def load(self) -> None:
        if self.reward_spec:
            self.scorer = build_engine(self.settings.run.for_inference(), self.reward_spec, Optim())

    def state(self) -> dict[str, Any]:
        spec = self.reward_spec
        return {"scores_chats": spec is not None} | ({"scores_images": True} if spec and spec.checkpoint.vision else {})

    def routes(self) -> dict[str, Route]:
        if not self.reward_spec:
            return {}
        reader = self.reward_reader
        return {
            "reward_model": Route(
                TEXT_OR_TOKENS,
                REWARDS,
                lambda inputs: list(map(unscored_sample, reader.read_text_or_tokens(inputs)[0])),
                self.rewards,
                batched=True,
            ),
            CHATS: Route({"chats": TensorSpec(bytes, (1,))}, REWARDS, self._read_chats, self.rewards, batched=True),
        }

    @cached_property
    def reward_reader(self) -> RequestReader:
        assert self.reward_spec
        return RequestReader.for_model(self.reward_spec.checkpoint, self.settings.serve)

    @cached_property
    def image_loader(self) -> ImageLoader:
        return ImageLoader(self.settings.run.data, embedded_only=True)

    def read_image(self, content: str) -> Part:
        """Check an image file that was sent in base64, and return its content part."""
        try:
            return self.image_loader.load(f"data:;base64,{content}")
        except ValueError as error:
            raise UserError(first_line(error)) from None

    def rewards(self, requests: list[list[Sample]]) -> list[Arrays]:
        """Score all the requests' rows as one batch, and return each request's `rewards`, of shape [rows, 1]."""
        scores = self.on_all_ranks(self._score, [row for rows in requests for row in rows])
        return [{"rewards": each[:, None]} for each in split_rows(scores, [len(rows) for rows in requests])]

    def _score(self, rows: list[Sample]) -> NDArray[np.float32]:
        """Return the rows' scores, of shape [rows]. Every rank calls this."""
        outputs = self.scorer.forward([[row] for row in rows])
        return np.array([float(out.scores) for out in outputs], np.float32)

    def _read_chats(self, inputs: Arrays) -> list[Sample]:
        """Tokenise the JSON chats in `chats` ([rows, 1]) with the reward model's own chat template."""
        reader = self.reward_reader
        rows: list[EncodedChat] = []
        limit = min(reader.context, reader.tokenizer.model_max_length)
        for text in single_column(inputs["chats"], "chats"):
            chat = parse_json(_CHAT, text, "chats")
            reader.check_text(text[sum(map(len, chat.images)) :])
            reader.check_image_bytes(sum(map(len, chat.images)) * 3 // 4)
            try:
                rows.append(self._encode_chat(chat, limit))
            except UserError:
                raise
            except Exception as error:
                # A chat template can raise any kind of exception.
                raise UserError(f"the model's template cannot render this chat: {first_line(error)}") from None
        reader.check_rows([np.array(row.tokens, np.int64) for row in rows])
        return [unscored_sample(row.tokens, row.images) for row in rows]

    def _encode_chat(self, chat: ChatToScore, limit: int) -> EncodedChat:
        if (places := len(image_parts(chat.messages))) != len(chat.images):
            raise UserError(f"a chat has {len(chat.images)} images, but its messages have {places} image parts")
        if not chat.images:
            tokenizer = self.reward_reader.tokenizer
            return EncodedChat(encode(tokenizer, limit, chat.messages, chat.tools, chat.completion)["input_ids"])
        assert self.reward_spec
        head = self.reward_spec.checkpoint.reward_head or RewardHead()
        # Each part is replaced whole, since a path in one would make the worker read a file.
        parts = map(self.read_image, chat.images)
        messages = map_chat_images(chat.messages, lambda part: next(parts))
        return encode_with_images(
            self._image_encoder, limit, head.max_image_tokens, messages, chat.tools, chat.completion
        )

    @cached_property
    def _image_encoder(self) -> ChatEncoder:
        assert self.reward_spec
        processor = self.reward_spec.checkpoint.image_processor
        return ChatEncoder(self.reward_reader.tokenizer, {}, image_processor=processor)


class RewardWorker(EngineWorker):
    def __init__(self, settings: WorkerSettings, parallel: Parallel) -> None:
        super().__init__(settings, parallel)
        self.model = self.open_reward_model(settings.run.model)
        self.set_reward_model(self.model)
