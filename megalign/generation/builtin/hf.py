"""The `hf` generator, which runs `transformers` inside the training processes."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from megalign.data.images.image import Image, ImageSpan
from megalign.engine.settings import Precision
from megalign.errors import UserError
from megalign.generation.builtin.dispatcher import AnswerKey, Assignments, Dispatcher, PrefixRouter
from megalign.generation.builtin.empty_model import EmptyModel
from megalign.generation.builtin.images import check_spans
from megalign.generation.builtin.runner import ModelRunner
from megalign.generation.builtin.scheduler import AnswerRequest, Scheduler
from megalign.generation.builtin.vision import GeneratorVision
from megalign.generation.generator import Completion, Generator, Request, RequestQueue
from megalign.generation.settings import DEFAULT_BATCH_SIZE, BuiltinGeneratorSettings, Sampling
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.vision.tower import VisionTower
from megalign.platform import ranks
from megalign.platform.device import CUDA, dtype_of, release_cached_memory, without_cudnn_attention
from megalign.platform.kernels import uses_onednn
from megalign.platform.matmul import through_onednn

PASSES_BETWEEN_PAUSES = 16
ROUND_SECONDS = 0.05
"""How long each of several ranks generates before they exchange requests and answers. A lone rank runs one pass."""


class HfGenerator(Generator):
    """A generator in which every rank holds the whole model and decodes a part of the answers."""

    def __init__(
        self,
        checkpoint: HfCheckpoint,
        precision: str,
        batch_size: int,
        stops: list[list[int]] | None = None,
        onednn: bool | Literal["auto"] = "auto",
        settings: BuiltinGeneratorSettings | None = None,
        shared_tower: Callable[[], VisionTower] | None = None,
    ) -> None:
        """Create a generator with no weights.

        Each of `stops` is a sequence of token ids that ends an answer. The default is the model's stop tokens.
        `shared_tower` returns the vision tower of the engine that the weights will come from, which saves a copy.
        """
        ranks.connect()
        settings, architecture = settings or BuiltinGeneratorSettings(), checkpoint.architecture
        self._checkpoint, self._batch_size = checkpoint, batch_size
        self._onednn = uses_onednn(precision, onednn)
        self._model = EmptyModel(checkpoint, dtype_of(precision), self._onednn)
        self._stops = stops or [[token] for token in checkpoint.stop_tokens()]
        self._router = PrefixRouter()
        cache_bytes = settings.prefix_cache_bytes(ranks.memory_per_rank(ranks.world_size()))
        # The host must not wait for the GPU inside a graph. LongRoPE does, to read the largest position.
        cuda_graphs = settings.cuda_graphs and CUDA and not self._model.experts_wait and not architecture.max_length
        self._vision = GeneratorVision(checkpoint, dtype_of(precision), shared_tower)
        runner = ModelRunner(
            self._model.module, architecture, cuda_graphs, self._vision if checkpoint.is_multimodal else None
        )
        self._scheduler = Scheduler(runner, batch_size, cache_bytes)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        precision: Precision = "auto",
        batch_size: int = DEFAULT_BATCH_SIZE,
        prefix_cache_gib: float | None = None,
        cuda_graphs: bool = True,
    ) -> Self:
        """Create a generator with the shapes and stop tokens of the model `name`. It has no weights until `refit`."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}")
        if prefix_cache_gib is not None and not 0 <= prefix_cache_gib < math.inf:
            raise UserError(f"prefix_cache_gib must be a finite number that is not negative, not {prefix_cache_gib}")
        settings = BuiltinGeneratorSettings(prefix_cache_gib=prefix_cache_gib, cuda_graphs=cuda_graphs)
        return cls(HfCheckpoint.open(name).with_weights(), precision, batch_size, settings=settings)

    def refit(self, weights: Iterable[tuple[str, Tensor]], version: int | None = None) -> None:
        """Replace the weights, and clear the cache. Later tokens have `version` in `Completion.versions`.

        The `pause` of `serve` may call this. Unfinished answers then keep their tokens and continue on the new weights.
        A vision tower's tensors are optional: those that `weights` lacks have the checkpoint's values.
        """
        self._clear_cache()
        self._model.load_weights(self._vision.take_tower_tensors(weights))
        self._scheduler.version = version

    def release(self) -> None:
        self._clear_cache()
        self._model.free_weights()
        release_cached_memory()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int | Sequence[int] = 0,
        pause: Callable[[], None] | None = None,
        images: Sequence[Sequence[Image | ImageSpan]] | None = None,
    ) -> list[list[Completion]]:
        """See `Generator.generate`. An image needs no span if the prompt's ids are those that the processor gives."""
        self._check_weights()
        seeds = [(*np.atleast_1d(np.array(seed, object)), index) for index in range(len(prompts))]
        if images is not None and len(images) != len(prompts):
            raise UserError(f"images must have one list for each of the {len(prompts)} prompts, not {len(images)}")
        requests = []
        for index, prompt in enumerate(prompts):
            self._check_request(prompt, sampling, seeds[index], f"prompt {index}")
            ids = list(map(int, prompt))
            spans = self._checked_spans(ids, images[index], f"prompt {index}") if images else ()
            requests.append(Request(ids, sampling, seeds[index], images=spans))
        # A prompt's samples are adjacent, so that they are usually on one rank and share its cache.
        numbers = np.array_split(np.arange(len(prompts) * sampling.samples), ranks.world_size())[ranks.rank()]
        finished: dict[AnswerKey, Completion] = {}
        # An engine that shares the tower finds the features in its cache. A call may have a whole dataset's prompts,
        # as in iterative DPO, so the cache gets room for the images of only `batch_size` of them.
        cached_prompts = np.unique(numbers // sampling.samples)[: self._batch_size]
        if cached_images := {span.image for index in cached_prompts for span in requests[index].images}:
            self._vision.tower.reserve(len(cached_images))

        def work() -> Iterator[None]:
            while self._scheduler.busy:
                yield
                for _ in range(PASSES_BETWEEN_PAUSES):
                    finished.update(self._step())

        with self._dropping_unfinished_answers():
            for index, sample in (divmod(number, sampling.samples) for number in numbers.tolist()):
                self._add(index, requests[index], sample)
            ranks.in_lockstep(work(), pause or (lambda: None))
        answers = _gather(finished)
        return [[answers[index, sample] for sample in range(sampling.samples)] for index in range(len(prompts))]

    def prefetch(self, images: Sequence[Sequence[ImageSpan]]) -> None:
        # These are the prompts of which `generate` gives this rank some answers.
        share = len(images) / ranks.world_size()
        own = images[math.floor(ranks.rank() * share) : math.ceil((ranks.rank() + 1) * share)]
        self._vision.prefetch(span.image for spans in own for span in spans)

    def serve(self, requests: RequestQueue | None, pause: Callable[[], None] | None = None) -> None:
        """Answer requests as they arrive, with continuous batching on every rank. See `Generator.serve`."""

        def check(request: Request) -> None:
            self._check_weights()
            self._check_request(request.prompt, request.sampling, request.seed, "a request's prompt")
            self._checked_spans(request.prompt, request.images, "a request's prompt")

        dispatcher = Dispatcher(requests, ranks.world_size(), check, self._router) if requests else None
        with ExitStack() as cleanup:
            cleanup.enter_context(self._dropping_unfinished_answers())
            if dispatcher:
                cleanup.enter_context(closing(dispatcher))
            while assignments := ranks.broadcast_on_host(dispatcher.next_assignments() if dispatcher else None):
                finished = _gather(self._run_round(assignments))
                if dispatcher:
                    dispatcher.deliver(finished)
                if pause:
                    pause()

    def _run_round(self, assignments: Assignments) -> dict[AnswerKey, Completion]:
        """Apply what rank 0 has decided, generate for a short time, and return the answers that have finished."""
        for rank, number, request in assignments.added:
            if rank == ranks.rank():
                for sample in range(request.sampling.samples):
                    self._add(number, request, sample)
        # A request may have been cancelled as soon as it was added.
        for key in assignments.cancelled:
            self._scheduler.remove(key)
        # The round is limited by time and not by passes, so that no rank waits long for another.
        deadline = time.monotonic() + (ROUND_SECONDS if ranks.world_size() > 1 else 0)
        finished = self._step()
        while self._scheduler.busy and time.monotonic() < deadline:
            finished |= self._step()
        return finished

    def _add(self, number: int, request: Request, sample: int) -> None:
        if limit := self._checkpoint.architecture.max_length:
            # One token beyond the limit would switch LongRoPE's frequencies for every sequence of its pass.
            length = min(request.sampling.max_new_tokens, limit - len(request.prompt))
            request = replace(request, sampling=request.sampling.model_copy(update={"max_new_tokens": length}))
        stops = [[token] for token in request.stop_tokens] if request.stop_tokens else self._stops
        tokenizer = self._tokenizer if request.sampling.stop else None
        self._scheduler.add((number, sample), AnswerRequest(request, sample, stops, tokenizer))

    def _step(self) -> dict[AnswerKey, Completion]:
        if not self._scheduler.busy:
            return {}
        self._check_weights()
        with through_onednn(self._onednn), without_cudnn_attention():
            return self._scheduler.step()

    @contextmanager
    def _dropping_unfinished_answers(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._scheduler.remove_all()

    def _clear_cache(self) -> None:
        self._scheduler.clear_cache()
        self._router.clear()

    @cached_property
    def _tokenizer(self) -> Any:
        return self._checkpoint.tokenizer()

    def _check_weights(self) -> None:
        if not self._model.has_weights:
            raise UserError("the generator has no weights: refit it after each release() and after a failed refit")

    def _check_request(self, prompt: Sequence[int], sampling: Sampling, seed: Sequence[int], name: str) -> None:
        """Raise `UserError` for a request that would fail later, on only the rank that answers it."""
        architecture = self._checkpoint.architecture
        if not _are_whole_numbers(prompt) or not len(prompt) or max(prompt) >= architecture.vocab_size:
            raise UserError(f"{name} must be a list of token ids, from 0 to {architecture.vocab_size - 1}")
        if (limit := architecture.max_length) and len(prompt) >= limit:
            raise UserError(
                f"{name} has {len(prompt)} tokens, but this model's longrope is implemented only up to {limit}"
            )
        if not _are_whole_numbers(seed):
            raise UserError("a seed must consist of whole numbers that are not negative")
        if sampling.router_replay and not architecture.experts:
            raise UserError(f"router_replay is for a mixture of experts, and {self._checkpoint.name} has no experts")
        if sampling.stop:
            _ = self._tokenizer

    def _checked_spans(self, prompt: list[int], images: Sequence[Any], name: str) -> tuple[ImageSpan, ...]:
        """Return the spans of a prompt's images, which are given either all with their spans or all without."""
        if isinstance(images, Sequence) and not images:
            return ()
        processor = self._checkpoint.image_processor
        if isinstance(images, Sequence) and all(isinstance(each, Image) for each in images):
            try:
                images = processor.locate(prompt, images)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
        if not (isinstance(images, Sequence) and all(isinstance(each, ImageSpan) for each in images)):
            raise UserError(f"the images of {name} must be a list of results of Image.open, or a list of ImageSpan")
        check_spans(prompt, images, processor, name)
        # A fault in the tower's files then refuses this request, instead of ending a forward pass.
        _ = self._vision.tower
        return tuple(images)


def _are_whole_numbers(values: Any) -> bool:
    """Return whether `values` is a flat list, array or tensor of integers that are not negative."""
    flat = np.array(values, object)
    return flat.ndim == 1 and all(isinstance(each, int | np.integer) and each >= 0 for each in flat)


def _gather(finished: dict[AnswerKey, Completion]) -> dict[AnswerKey, Completion]:
    """Return the answers that any rank has finished, on every rank."""
    parts = ranks.gather(finished) if ranks.world_size() > 1 else [finished]
    return {key: answer for part in parts for key, answer in part.items()}
