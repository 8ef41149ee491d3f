"""Score answers with a sequence classifier that has a vision tower, and so sees a prompt's images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoModelForSequenceClassification
from transformers.modeling_layers import GenericForSequenceClassification

from megalign.data.chat import ChatEncoder, EncodedChat
from megalign.data.fields import Message
from megalign.data.images.parts import image_part, image_parts, map_chat_images, part_image
from megalign.data.images.processor import TOWER_INPUTS, ImageProcessor
from megalign.data.prompts import Prompt
from megalign.errors import UserError
from megalign.hf.heads import classifier_class
from megalign.hf.vision.inputs import image_inputs
from megalign.platform.device import without_cudnn_attention
from megalign.rewards.classifier import ClassifierReward


def encode_with_images(
    encoder: ChatEncoder,
    max_length: int,
    max_image_tokens: int | None,
    chat: list[Message],
    tools: list[Any] | None,
    completion: str,
) -> EncodedChat:
    """Tokenise a completion after its prompt, with the images at the reward model's own resolution.

    A text longer than `max_length` loses its start, but never an image.
    """
    chat = map_chat_images(chat, lambda part: image_part(replace(part_image(part), max_tokens=max_image_tokens)))
    whole = encoder.encode_whole_with_images([*chat, {"role": "assistant", "content": completion}], tools)
    excess = max(0, len(whole.tokens) - max_length)
    if any(span.start < excess for span in whole.images):
        raise UserError(
            f"the chat has {len(whole.tokens)} tokens, and cutting it to the reward model's {max_length} would lose "
            "an image"
        )
    return EncodedChat(whole.tokens[excess:], tuple(span.moved(-excess) for span in whole.images))


class VisionClassifierReward(ClassifierReward):
    """A classifier whose tower computes a prompt's images once, for all its answers."""

    reads_images = True

    @cached_property
    def processor(self) -> ImageProcessor:
        return ImageProcessor(self.folder, self.config.image_token_id)

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, {}, image_processor=self.processor)

    @cached_property
    def model(self) -> Any:
        if classifier_class(self.config.model_type):
            return self._load(AutoModelForSequenceClassification)
        # `transformers` has no classifier for this type, so make one as it makes those of other types.
        (base,) = MODEL_MAPPING[type(self.config)].__bases__
        bases = GenericForSequenceClassification, base
        return self._load(type("ForSequenceClassification", bases, {"__module__": base.__module__}))

    @torch.no_grad()
    def _score(self, model: Any, prompt: Prompt, completions: Sequence[str]) -> list[float]:
        if not (self.reads_prompt and image_parts(prompt.chat)):
            return super()._score(model, prompt, completions)
        limits = self.max_length, self.reward_head.max_image_tokens
        chats = [encode_with_images(self.encoder, *limits, prompt.chat, prompt.tools, each) for each in completions]
        images = [span.image for span in chats[0].images]
        all_inputs = image_inputs(self.processor, images, [chat.tokens for chat in chats])
        pixels = {name: each for name, each in all_inputs[0].items() if name.startswith(TOWER_INPUTS)}
        scores = []
        with without_cudnn_attention():
            features = model.base_model.get_image_features(**_to_device(pixels, model), return_dict=True)
            for chat, inputs in zip(chats, all_inputs, strict=True):
                text = {"input_ids": chat.tokens, "attention_mask": [1] * len(chat.tokens)}
                others = _to_device({name: inputs[name] for name in inputs if not name.startswith("pixel_")}, model)
                scores += self._forward(model, [text], 0, mm_encoder_outputs={"image": features}, **others)
        return scores


def _to_device(tensors: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to(model.device) for name, tensor in tensors.items()}
