"""Continuous batching on one rank: an answer joins the batch as soon as another leaves it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megalign.generation.builtin.batch import Span
from megalign.generation.builtin.images import PromptImages
from megalign.generation.builtin.prefix_cache import ZERO_SLOT, PrefixCache, SlotTable
from megalign.generation.builtin.runner import ModelRunner
from megalign.generation.builtin.sampling import draw
from megalign.generation.generator import Completion, Request
from megalign.generation.stop_strings import has_stop_string
from megalign.platform.device import CUDA, on_device

PREFILL_TOKENS = 2048 if CUDA else 512
"""The most prompt tokens that one pass computes (chunked prefill)."""
PREFILL_KEYS = 32 * PREFILL_TOKENS
"""A prefill pass takes no further prompt once those that it has attend to this many keys."""
MIN_TOKEN_GROWTH, MIN_STATE_GROWTH = 1024, 4


@dataclass(frozen=True)
class AnswerRequest:
    """One of the answers that a request asks for."""

    request: Request
    sample: int
    stops: Sequence[list[int]]
    """The sequences of token ids that end the answer."""
    tokenizer: Any = None
    """The tokenizer with which to find the request's stop strings, if it has any."""


class _RunningAnswer:
    """A prompt and the tokens that have been sampled after it."""

    def __init__(self, answer_request: AnswerRequest, images: PromptImages | None) -> None:
        request = answer_request.request
        self.answer_request, self.sampling = answer_request, request.sampling
        self.tokens, self.prompt_length = list(request.prompt), len(request.prompt)
        self.images, self.keys = images, request.cache_keys()
        """`keys` has each token's key in the prefix cache."""
        self.logprobs: list[float] = []
        self.versions: list[int | None] = []
        self.earlier_experts: NDArray[np.int16] | None = None
        """The experts of the tokens that were computed before the latest refit."""
        # Add 1 because NumPy ignores trailing zeros in a seed.
        self.random = np.random.default_rng([*request.seed, answer_request.sample + 1])
        self.slots = np.empty(self.prompt_length + self.sampling.max_new_tokens, np.int64)
        self.restart()

    def restart(self) -> None:
        """Forget the slots, so that all the tokens are computed again."""
        self.cached = 0
        """How many of the tokens have a slot."""
        self.computed = 0
        """Where the next pass starts. It lags `cached` if a token's logits or recurrent state are still needed."""
        self.state = ZERO_SLOT
        """The slot of the recurrent state after the computed tokens."""
        self.keeps_state = False
        """Whether other sequences are likely to continue from that state."""

    @property
    def is_prefilling(self) -> bool:
        return self.computed < len(self.tokens) - 1

    @property
    def last_slot(self) -> int:
        return int(self.slots[self.cached - 1]) if self.cached else ZERO_SLOT

    def finish(self) -> Literal["stop", "length"] | None:
        """Return why the answer ends with its latest token, or None if it continues."""
        length, strings = len(self.logprobs), self.sampling.stop
        if any(len(stop) <= length and self.tokens[-len(stop) :] == stop for stop in self.answer_request.stops):
            return "stop"
        if strings and has_stop_string(self.tokens[-length:], strings, self.answer_request.tokenizer):
            return "stop"
        return "length" if length == self.sampling.max_new_tokens else None


class Scheduler:
    """The scheduler of continuous batching, which decides what each forward pass computes.

    Every answer is a sequence of its own, which takes from the prefix cache whatever another has computed or is
    computing. That one rule shares a prompt among its answers, a system prompt among prompts, and a chat among turns.
    """

    def __init__(self, runner: ModelRunner, batch_size: int, cache_bytes: float) -> None:
        """Run at most `batch_size` answers at once, and keep `cache_bytes` of finished ones."""
        self.runner, self._batch_size, self._cache_bytes = runner, batch_size, cache_bytes
        self._is_recurrent = runner.architecture.recurrent is not None
        self._waiting: dict[Hashable, AnswerRequest] = {}
        self._running: dict[Hashable, _RunningAnswer] = {}
        self.version: int | None = None
        """The version of the model's weights, which is recorded with each token."""
        self.clear_cache()

    def clear_cache(self) -> None:
        """Free the cache, which new weights make invalid. The running answers will be prefilled again."""
        for answer in self._running.values():
            if answer.sampling.router_replay and answer.computed:
                answer.earlier_experts = self._experts(answer)
            answer.restart()
        self.runner.clear()
        self._tokens = PrefixCache(MIN_TOKEN_GROWTH)
        self._states = SlotTable(MIN_STATE_GROWTH)
        """The recurrent states, each keyed by the id of the prefix that it follows."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, key: Hashable, answer: AnswerRequest) -> None:
        self._waiting[key] = answer

    def remove(self, key: Hashable) -> None:
        """Drop an answer, unless it has finished already. Its tokens stay in the prefix cache."""
        self._waiting.pop(key, None)
        if answer := self._running.pop(key, None):
            self._tokens.release(answer.slots[: answer.cached])
            self._states.release(np.array([answer.state]))

    def remove_all(self) -> None:
        for key in [*self._waiting, *self._running]:
            self.remove(key)

    def step(self) -> dict[Any, Completion]:
        """Run one forward pass, and return the answers that it has finished, by their keys."""
        try:
            with torch.profiler.record_function("generation"):
                return self._step()
        except BaseException:
            # The cache now lists tokens that were never computed.
            self._running.clear()
            self.clear_cache()
            raise

    @torch.inference_mode()
    def _step(self) -> dict[Any, Completion]:
        self._admit_waiting_answers()
        for answer in self._running.values():
            if answer.is_prefilling:
                self._skip_cached_tokens(answer)
        # Prompts come first, so that their answers join the others and decoding runs on full batches.
        prefilling = {key: each for key, each in self._running.items() if each.is_prefilling}
        answers = prefilling or self._running
        planned = self._plan(list(answers.values()))
        # Sorting by path puts the sequences with a common prefix next to each other.
        planned.sort(key=lambda each: each[0].path.tobytes())
        if self._is_recurrent:
            self._assign_states(planned)
        self.runner.reserve(self._tokens.capacity, self._states.capacity)
        logits = self.runner.run([span for span, _ in planned])
        self._limit_idle_slots()
        for span, sharers in planned:
            for answer in sharers:
                answer.computed = len(span.path)
        self._sample(logits, [sharers for span, sharers in planned if span.needs_logits])
        sampled = {answer for span, sharers in planned if span.needs_logits for answer in sharers}
        reasons = {key: answer.finish() for key, answer in answers.items() if answer in sampled}
        return {key: self._complete(key, reason) for key, reason in reasons.items() if reason}

    def _admit_waiting_answers(self) -> None:
        vision, has_new_images = self.runner.vision, False
        for key in list(islice(self._waiting, self._batch_size - len(self._running))):
            answer_request, images = self._waiting.pop(key), None
            if spans := answer_request.request.images:
                assert vision
                images, has_new_images = PromptImages(answer_request.request.prompt, spans, vision.checkpoint), True
            self._running[key] = _RunningAnswer(answer_request, images)
        if vision and has_new_images:
            # An image may be needed by several passes: it may span two chunks, or follow different text in two prompts.
            running = (answer.answer_request.request for answer in self._running.values())
            vision.tower.reserve(len({span.image for request in running for span in request.images}))

    def _plan(self, answers: list[_RunningAnswer]) -> list[tuple[Span, list[_RunningAnswer]]]:
        """Return the spans of the next pass, each with the answers that it advances."""
        planned: list[tuple[Span, list[_RunningAnswer]]] = []
        sampled_after: dict[int, list[_RunningAnswer]] = {}
        first_slots: set[int] = set()
        tokens = keys = 0
        for answer in answers:
            self._skip_cached_tokens(answer)
            start, length = answer.computed, len(answer.tokens)
            if answer.cached == length and answer.last_slot in sampled_after and start == length - 1:
                sampled_after[answer.last_slot].append(answer)
                continue
            stop = self._next_stop(answer)
            if answer.is_prefilling:
                stop = min(stop, start + PREFILL_TOKENS - tokens)
                # A recurrent state that this pass computes for another answer can be read only in the next.
                awaits_state = answer.cached > start and answer.slots[start] in first_slots
                if stop <= start or keys > PREFILL_KEYS or awaits_state:
                    continue
                if answer.images:
                    # The tokens of a bidirectional image need each other's keys, so no chunk may end among them.
                    stop = answer.images.last_visible(stop - 1) + 1
            cached = min(answer.cached, stop) - start
            for token in answer.keys[answer.cached : stop]:
                answer.slots[answer.cached] = self._tokens.add_token(answer.last_slot, token)
                answer.cached += 1
            sharers = [answer]
            span = Span(answer.tokens[start:stop], answer.slots[:stop], cached, stop == length, answer.images)
            planned.append((span, sharers))
            first_slots.add(int(answer.slots[start]))
            tokens, keys = tokens + stop - start, keys + stop
            if stop == length:
                sampled_after[answer.last_slot] = sharers
        return planned

    def _skip_cached_tokens(self, answer: _RunningAnswer) -> None:
        """Advance an answer over the tokens that the cache has, except its last, whose logits are needed."""
        start, slot = answer.cached, answer.last_slot
        for token in answer.keys[start:]:
            if (found := self._tokens.find_token(slot, token)) is None:
                break
            answer.slots[answer.cached] = slot = found
            answer.cached += 1
        self._tokens.acquire(answer.slots[start : answer.cached])
        furthest = min(answer.cached, len(answer.tokens) - 1)
        if not self._is_recurrent:
            answer.computed = furthest
            return
        for length in range(furthest, answer.computed, -1):
            if state := self._states.find(self._tokens.prefix_ids[answer.slots[length - 1]]):
                self._states.acquire(state)
                self._leave_state(answer)
                answer.computed, answer.state, answer.keeps_state = length, state, True
                return

    def _next_stop(self, answer: _RunningAnswer) -> int:
        """Return the position before which an answer's next span ends, if the pass has room for it.

        A recurrent state exists only where a span has ended. So a span ends where other sequences may continue: where
        the prompt leaves the cached tokens, and before the prompt's last token.
        """
        length = len(answer.tokens)
        if not self._is_recurrent:
            return length
        return min(stop for stop in (answer.cached, length - 1, length) if stop > answer.computed)

    def _assign_states(self, planned: list[tuple[Span, list[_RunningAnswer]]]) -> None:
        """Move each answer to the slot of the state that its span will write."""
        # Freeing all the old states first lets the new ones take their slots.
        for span, sharers in planned:
            span.state_before = sharers[0].state
            for answer in sharers:
                self._leave_state(answer)
        for span, sharers in planned:
            prefix = self._tokens.prefix_ids[span.path[-1]]
            for answer in sharers:
                if state := self._states.find(prefix):
                    self._states.acquire(state)
                answer.state = span.state_after = state or self._states.add(prefix)
                is_fork = span.cached == len(span.tokens) and len(span.path) < answer.prompt_length
                answer.keeps_state = is_fork or len(span.path) == answer.prompt_length - 1

    def _leave_state(self, answer: _RunningAnswer) -> None:
        if answer.keeps_state:
            self._states.release(np.array([answer.state]))
        else:
            self._states.discard(answer.state)

    def _limit_idle_slots(self) -> None:
        """Turn the limit in bytes into one in slots, whose size is known once a pass has created the tensors."""
        if not self._tokens.max_idle:
            share = int(self._cache_bytes / 2 if self._is_recurrent else self._cache_bytes)
            self._tokens.max_idle = share // max(1, self.runner.tokens.slot_bytes)
            self._states.max_idle = share // max(1, self.runner.states.slot_bytes)

    def _sample(self, logits: Tensor, answers_by_row: list[list[_RunningAnswer]]) -> None:
        """Append a token to each answer, drawn from its row of `logits` [rows, vocabulary]."""
        groups = defaultdict[Hashable, list[tuple[int, _RunningAnswer]]](list)
        for row, answers in enumerate(answers_by_row):
            for answer in answers:
                groups[answer.sampling.temperature, answer.sampling.top_k, answer.sampling.top_p].append((row, answer))
        for group in groups.values():
            rows = [row for row, _ in group]
            own = logits if rows == list(range(len(logits))) else logits.index_select(0, on_device(np.array(rows)))
            uniforms = on_device(np.array([answer.random.random() for _, answer in group]))
            tokens, logprobs = draw(own, uniforms, group[0][1].sampling)
            drawn = torch.stack([tokens.double(), logprobs.double()], 1).tolist()
            for (_, answer), (token, logprob) in zip(group, drawn, strict=True):
                answer.tokens.append(int(token))
                answer.keys.append(int(token))
                answer.logprobs.append(logprob)
                answer.versions.append(self.version)

    def _experts(self, answer: _RunningAnswer) -> NDArray[np.int16]:
        """Return the experts of an answer's computed tokens, as [tokens, expert layers, experts per token]."""
        experts, earlier = self.runner.experts(answer.slots[: answer.computed]), answer.earlier_experts
        return experts if earlier is None else np.concatenate([earlier, experts[len(earlier) :]])

    def _complete(self, key: Hashable, finish: Literal["stop", "length"]) -> Completion:
        answer = self._running[key]
        experts = self._experts(answer) if answer.sampling.router_replay else None
        versions = None if None in answer.versions else cast(list[int], answer.versions)
        self.remove(key)
        return Completion(answer.tokens[answer.prompt_length :], answer.logprobs, finish, versions, experts)
