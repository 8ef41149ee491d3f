"""Score answers with a tool-augmented reward model, as trained by the `tool_reward` recipe."""

import copy
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any

from transformers import AutoModelForCausalLM
from transformers.utils import logging

from megalign.data.chat import ChatEncoder
from megalign.data.prompts import Prompt
from megalign.data.settings import TraceSettings
from megalign.data.traces import Piece, TraceEncoder
from megalign.generation.builtin.runner import ModelRunner
from megalign.generation.builtin.scheduler import AnswerRequest, Scheduler
from megalign.generation.generator import Completion, Request
from megalign.generation.settings import DEFAULT_BATCH_SIZE, Sampling
from megalign.hf.read_architecture import read_architecture
from megalign.platform.patches.decoding import patch_model
from megalign.rewards.classifier import ClassifierReward, without_images
from megalign.rewards.settings import RewardSource
from megalign.tools.toolbox import Toolbox
from megalign.tools.tracer import Tracer, trace_stops


class ToolAugmentedReward(ClassifierReward):
    """A classifier that first generates a trace of tool calls about each answer, and then scores the whole text."""

    def __init__(self, reward: RewardSource, precision: str) -> None:
        super().__init__(reward, precision)
        assert self.reward_head.trace
        self.encoder = TraceEncoder(
            TraceSettings(**self.reward_head.trace.model_dump()), ChatEncoder(self.tokenizer, {})
        )
        self.toolbox = Toolbox(reward)
        config = copy.deepcopy(self.config.get_text_config())
        # The checkpoint names the classifier's class, but the traces come from the language model.
        config.architectures = None
        self.architecture = read_architecture(config)

    @cached_property
    def model(self) -> Any:
        """The classifier. Its attribute `language_model` shares the same layers, and generates the traces."""
        level = logging.get_verbosity()
        # Silence the warning that each model class gives about the other's unused head.
        logging.set_verbosity_error()
        try:
            language_model = self._load(AutoModelForCausalLM)
            model = super().model
        finally:
            logging.set_verbosity(level)
        model.model, model.language_model = language_model.model, language_model
        patch_model(language_model)
        return model

    def start(self) -> None:
        self.toolbox.schemas()
        super().start()

    def close(self) -> None:
        self.toolbox.close()
        super().close()

    def _score(self, model: Any, prompt: Prompt, completions: Sequence[str]) -> list[float]:
        chat = without_images(prompt.chat)
        openings = [self._truncate_left(self.encoder.opening(chat, prompt.row, each)) for each in completions]
        tracer = Tracer(self.reward, self.encoder, partial(self._generate, model.language_model), self.toolbox.run)
        texts = tracer.traces([self.encoder.encode(opening) for opening in openings])
        return self._score_encoded(model, [{"input_ids": text, "attention_mask": [1] * len(text)} for text in texts])

    def _truncate_left(self, opening: list[Piece]) -> list[Piece]:
        """Drop tokens from the start of `opening` until it leaves room for a trace in the model's context."""
        remaining = max(1, self.max_length - self.reward.trace_tokens - 1)
        kept: list[Piece] = []
        for ids, _ in reversed(opening):
            kept.insert(0, (ids[max(0, len(ids) - remaining) :], False))
            remaining -= len(kept[0][0])
        return kept

    def _generate(self, language_model: Any, texts: list[list[int]], sampling: Sampling) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with closing(ModelRunner(language_model, self.architecture)) as runner:
            scheduler = Scheduler(runner, DEFAULT_BATCH_SIZE, cache_bytes=0)
            for index, text in enumerate(texts):
                scheduler.add(index, AnswerRequest(Request(text, sampling, (index,)), 0, trace_stops(self.encoder)))
            while scheduler.busy:
                completions |= scheduler.step()
        return [completions[index] for index in range(len(texts))]
