"""The public training API: a Hugging Face model that runs on Megatron-Core."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Self

from torch import Tensor

from megalign.bridge.export import write_adapter, write_from_rank_0, write_model
from megalign.bridge.model import MegatronModel
from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.quantize_settings import RANGES_FILE, InputRanges, QuantizationFormat
from megalign.bridge.quantizers import Quantizers
from megalign.bridge.settings import Kernels, Lora, Parallel, Vision
from megalign.bridge.stream import Selection, WeightStream
from megalign.data.images.image import Image, ImageSpan
from megalign.data.sample import Group
from megalign.engine.batch import Totals
from megalign.engine.heads.kl import TeacherOutputs
from megalign.engine.images import own_images
from megalign.engine.loss import LossFunction, Outputs, Teacher
from megalign.engine.offload import IdleOffload
from megalign.engine.optimizer import Optimizer
from megalign.engine.passes import PackedBatch, Passes
from megalign.engine.reference import ReferenceWeights
from megalign.engine.results import OutputTable
from megalign.engine.schedule import HeadRequest
from megalign.engine.settings import Moe, Optim, Precision, Tokens
from megalign.engine.sizing import size_for_engine
from megalign.engine.state import training_state
from megalign.engine.state.storage import ShardSnapshot
from megalign.engine.tree import PrefixTree
from megalign.engine.usage import Usage
from megalign.errors import NonFiniteError, UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.heads import Head, with_head
from megalign.hf.settings import Pooling
from megalign.hf.unused_tensors import carry_unused, with_unused_listed
from megalign.hf.vision.tower import VisionTower
from megalign.platform import ranks
from megalign.platform.device import has_device_memory, seeded

type Folder = str | os.PathLike[str]


class Engine:
    """A model and its optimizer. All ranks make the same calls with the same arguments, and get the same results."""

    def __init__(
        self,
        spec: ModelSpec,
        reference: HfCheckpoint,
        *,
        optim: Optim,
        moe: Moe,
        microbatch_tokens: Tokens,
        share_prefixes: bool,
        max_microbatch_tokens: Tokens = "auto",
        offload_when_idle: bool = False,
    ) -> None:
        self._spec, self._optim = spec, optim
        self._model = MegatronModel(spec)
        self._model.load()
        self._reference = ReferenceWeights(reference, self._model)
        size = size_for_engine(spec, optim, microbatch_tokens, max_microbatch_tokens)
        self._passes = Passes(spec, self._model, size, share_prefixes, moe)
        self._backward_calls = 0
        """The number of `forward_backward` calls whose gradients are held for the next step."""
        self._quantizers: Quantizers | None = None
        self._quantization_files: dict[str, bytes] = {}
        self._idle = IdleOffload(self._model) if offload_when_idle and has_device_memory() else None
        self._leave_device()

    @classmethod
    def from_pretrained(
        cls,
        name: Folder,
        *,
        parallel: Parallel | None = None,
        optim: Optim | None = None,
        precision: Precision = "auto",
        reference: Folder | None = None,
        microbatch_tokens: Tokens = "auto",
        max_microbatch_tokens: Tokens = "auto",
        share_prefixes: bool = True,
        recompute: bool = False,
        trust_remote_code: bool = False,
        lora: Lora | None = None,
        moe: Moe | None = None,
        kernels: Kernels | None = None,
        seed: int = 0,
        head: Head = "lm",
        pooling: Pooling | None = None,
        offload_when_idle: bool = False,
        vision: Vision | None = None,
    ) -> Self:
        """Load a model from the hub or from a folder.

        `reference` names the frozen reference model, which by default has the starting weights. `head` selects what
        a pass returns: log-probs (`lm`), a value for each token (`value`), or a score for each sample (`reward`, read
        out by `pooling`). With `offload_when_idle`, the engine waits in host memory between its calls. `vision` says
        which part of a vision tower learns. A reward model needs it to be trained on images, and is then saved with
        its tower.
        """
        checkpoint = with_head(HfCheckpoint.open(name, trust_remote_code, head != "lm"), head, pooling)
        checkpoint = replace(checkpoint, keeps_vision=True) if vision else checkpoint
        moe = moe or Moe()
        moe.check(checkpoint.architecture.experts is not None)
        parallel = (parallel or Parallel()).for_world_size(ranks.world_size())
        spec = ModelSpec(checkpoint, parallel, precision, recompute, lora or Lora(), kernels or Kernels(), seed)
        spec = replace(spec, vision=vision or Vision()).checked().with_weights()
        frozen = spec.checkpoint
        if reference is not None:
            frozen = with_head(HfCheckpoint.open(reference, scalar_head=head != "lm"), head, pooling).as_reference_of(
                frozen
            )
        return cls(
            spec,
            frozen,
            optim=optim or Optim(),
            moe=moe,
            microbatch_tokens=microbatch_tokens,
            max_microbatch_tokens=max_microbatch_tokens,
            share_prefixes=share_prefixes,
            offload_when_idle=offload_when_idle,
        )

    # Forward and backward passes

    def forward(
        self,
        groups: Sequence[Group],
        *,
        weights: Literal["current", "reference"] = "current",
        temperature: float = 1.0,
        entropy: bool = False,
        teacher: Teacher | None = None,
    ) -> list[Outputs]:
        """Return each sample's outputs, on the CPU and in the order of `groups`. No gradients are computed."""
        return self._forward(groups, weights, temperature, entropy, teacher).by_sample()

    def logprobs(self, groups: Sequence[Group], *, weights: Literal["current", "reference"] = "current") -> Tensor:
        """Return the log-probs that `forward` would return, concatenated: [scored tokens of all the samples].

        For a step of many thousands of samples, this is much quicker than making an `Outputs` for each.
        """
        return self._forward(groups, weights).concatenated().logprobs

    def _forward(
        self,
        groups: Sequence[Group],
        weights: str,
        temperature: float = 1.0,
        entropy: bool = False,
        teacher: Teacher | None = None,
    ) -> OutputTable:
        packed = self._passes.packed(groups, reference=weights == "reference")
        request = self._head_request(packed, temperature, entropy, teacher)
        if weights not in ("current", "reference"):
            raise UserError(f"weights is 'current' or 'reference', not {weights!r}")
        tower = None
        if packed.has_images:
            tower = self._reference.tower if weights == "reference" else self._model.tower
        # An overlapped all-gather that ended during the pass would overwrite the reference's weights.
        self._wait_for_weights()
        with self._passes.usage.timed("forward"), self._on_device(), ExitStack() as stack:
            if weights == "reference":
                stack.enter_context(self._reference.in_use())
                if self._quantizers:
                    stack.enter_context(self._quantizers.off())
            return self._passes.outputs(packed, request, tower)

    def evaluate(
        self,
        groups: Sequence[Group],
        loss: LossFunction,
        *,
        totals: Totals | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
        teacher: Teacher | None = None,
    ) -> dict[str, float]:
        """Return the metrics that `forward_backward` would return, without computing gradients."""
        packed = self._passes.packed(groups)
        request = self._head_request(packed, temperature, entropy, teacher)
        with self._passes.usage.timed("forward"), self._on_device():
            return self._passes.metrics(groups, packed, loss, totals or packed.totals, request)

    def forward_backward(
        self,
        groups: Sequence[Group],
        loss: LossFunction,
        *,
        accumulate: bool = False,
        totals: Totals | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
        teacher: Teacher | None = None,
    ) -> dict[str, float]:
        """Compute the loss's gradients, and return `loss`, the loss's own metrics, `tokens` and `computed_tokens`.

        With `accumulate`, the gradients are added to those of the earlier calls since the last `step`. The loss's
        means divide by `totals`, which by default counts these `groups`.
        """
        packed = self._passes.packed(groups)
        if self._spec.checkpoint.reward_head and not self._spec.checkpoint.keeps_vision and packed.has_images:
            raise UserError(
                "to train a reward model on images, pass vision=Vision(), so that it is saved with its tower"
            )
        if self._backward_calls and not accumulate:
            raise UserError(
                "the engine holds gradients already: call step() before calling it again, or pass accumulate=True"
            )
        request = self._head_request(packed, temperature, entropy, teacher)
        # If this pass fails, the whole step's gradients are dropped, so that the next step starts clean.
        earlier_calls, self._backward_calls = self._backward_calls, 0
        with self._passes.usage.timed("optimizer"):
            # The engine stays on the device until `step`.
            self._return_to_device(training=True)
            earlier_gradients = self._optimizer.copy_gradients() if earlier_calls else None
            self._optimizer.zero_gradients()
        with self._passes.usage.timed("forward_backward"), seeded(*self._dropout_seed(earlier_calls)):
            metrics = self._passes.metrics(groups, packed, loss, totals or packed.totals, request, self._optimizer)
        if not math.isfinite(metrics["loss"]):
            raise NonFiniteError(f"the loss is {metrics['loss']}; the weights were not updated")
        if earlier_gradients:
            self._optimizer.add_gradients(earlier_gradients)
        self._backward_calls = earlier_calls + 1
        return metrics

    def prefetch(self, groups: Sequence[Group]) -> None:
        """Check these groups, pack them into microbatches, and decode their images, ahead of their passes.

        Another thread may call this during a pass.
        """
        packed = self._passes.prefetch(groups)
        if packed and packed.has_images and self._model.has_loaded_tower:
            self._model.tower.prefetch(own_images(packed.trees))

    def locate_images(self, tokens: Sequence[int], images: Sequence[Image]) -> tuple[ImageSpan, ...]:
        """Return the `images` argument of a `Sample`, given the token ids that the model's processor has made."""
        return self._spec.checkpoint.image_processor.locate(tokens, images)

    @property
    def vision_tower(self) -> VisionTower:
        """The model's vision tower, with the current weights. A generator on this rank can share it."""
        return self._model.tower

    def take_usage(self) -> Usage:
        """Return the time and the FLOPs that this rank's passes and updates have taken since the last call."""
        return self._passes.usage.take()

    # The optimizer

    def step(self, lr: float | None = None) -> float:
        """Clip the gradients and update the weights. Return the gradient's norm before clipping."""
        self._expect_gradients("step")
        self._backward_calls = 0
        with self._passes.usage.timed("optimizer"):
            norm = self._optimizer.step(self._optim.lr if lr is None else lr)
            self._after_weights_change()
            self._leave_device()
        return norm

    @property
    def update_count(self) -> int:
        """The number of optimizer steps taken, including those of a loaded state. One rank may read it alone."""
        return self._optimizer.updates if self._has_optimizer else 0

    def reset_optimizer(self) -> None:
        """Set Adam's moments and the update count to zero, and keep the weights."""
        with self._on_device(training=True):
            self._optimizer.reset()

    def save_state(self, folder: Folder) -> None:
        """Write the trained weights in fp32, Adam's moments and the update count to a new or empty folder."""
        training_state.save(Path(folder), self.snapshot_state(), self._quantization_files)

    def snapshot_state(self) -> ShardSnapshot:
        """Copy the training state to host memory, so that a thread can `write` it while training continues."""
        with self._on_device(training=True):
            return training_state.snapshot(self._model, self._optimizer)

    def load_state(self, folder: Folder, *, update_count: int | None = None) -> None:
        """Load a state that was saved under any layout, and drop any gradients that are held.

        A caller that keeps its own index of a checkpoint gives `update_count`, and then vouches for the files.
        """
        if update_count is None:
            update_count = training_state.verified_update_count(Path(folder))
        with self._on_device(training=True):
            training_state.load(self._model, self._optimizer, Path(folder), update_count)
            self._backward_calls = 0
            self._after_weights_change()

    # Weights in Hugging Face's form

    def hf_weights(self, *, quantized: bool = False) -> WeightStream:
        """Stream whole tensors under their Hugging Face names, with LoRA merged. Every rank must read to the end.

        With `quantized`, the weights are rounded as the passes round them after `quantize`.
        """

        def read(selection: Selection) -> Iterator[tuple[str, Tensor]]:
            with self._on_device():
                self._wait_for_weights()
                if quantized and self._quantizers:
                    yield from self._model.hf_weights(selection, self._quantizers.fake_quantized)
                else:
                    yield from self._model.hf_weights(selection)

        return WeightStream(read, self._model.weights.place, self._spec.adapters)

    def hf_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Stream the fp32 gradients that the next `step` will clip and apply, in the form of `hf_weights`."""
        self._expect_gradients("hf_gradients")
        self._optimizer.gather_gradients()
        return self._model.weights.stream(lambda local: local.parameter.main_grad, self._model.trained)

    def hf_files(self) -> dict[str, bytes]:
        """Return the files that `save` writes beside the weights, such as the config and the tokenizer, by name."""
        return self._config_files | self._quantization_files

    def save(self, folder: Folder, *, adapter: bool = False) -> None:
        """Write a new folder that `transformers` can load, or with `adapter`, one that `peft` can load."""
        checkpoint, adapters = self._spec.checkpoint, self._spec.adapters
        if not adapter:
            weights, unused = self.hf_weights(), self._spec.unused_tensors
            return write_from_rank_0(
                Path(folder),
                weights,
                lambda path: write_model(path, *carry_unused(weights, self.hf_files(), unused, checkpoint)),
            )
        if adapters is None:
            raise UserError("there is no adapter to save: this engine trains all its weights")
        self._wait_for_weights()
        with self._on_device():
            trained = self._model.weights.stream(lambda local: local.parameter, self._model.trained)
            files = self.hf_files() if checkpoint.template or checkpoint.reward_head else None
            write = partial(write_adapter, base=checkpoint.name, adapters=adapters, trained=trained, description=files)
            write_from_rank_0(Path(folder), trained, write)

    def quantize(
        self, format: QuantizationFormat, groups: Sequence[Group], *, ranges_from: Folder | None = None
    ) -> None:
        """Start quantisation-aware training: from now on, passes of the current weights round as `format` does.

        The ranges of the layers' inputs are calibrated on `groups`, unless the folder `ranges_from` holds them.
        """
        if self._quantizers:
            raise UserError("this engine is quantised already")
        self._spec.check_quantizable(format)
        ranges = InputRanges.from_folder(Path(ranges_from), format) if ranges_from else None
        self._wait_for_weights()
        with self._on_device():
            quantizers = Quantizers(self._model, format)
            quantizers.update_weight_ranges()
        ranges = ranges or InputRanges(format=format, inputs=quantizers.calibrate(partial(self.forward, groups)))
        quantizers.set_input_ranges(ranges.inputs)
        self._quantizers = quantizers
        self._quantization_files = {RANGES_FILE: ranges.model_dump_json(indent=1).encode()}

    @cached_property
    def _config_files(self) -> dict[str, bytes]:
        files = config_files(self._spec.checkpoint, self._model.config.params_dtype)
        return with_unused_listed(files, self._spec.unused_tensors)

    @cached_property
    def _optimizer(self) -> Optimizer:
        """The optimizer is built at first use, so an engine that only runs forward holds nothing but its weights."""
        parallel = self._spec.parallel
        overlap = parallel.overlap and (parallel.dp, parallel.cp) != (1, 1)
        return Optimizer(
            self._model.chunks, self._optim, overlap, self._model.tower.model if self._model.tower_slots else None
        )

    @property
    def _has_optimizer(self) -> bool:
        return "_optimizer" in vars(self)

    def _wait_for_weights(self) -> None:
        if self._has_optimizer:
            self._optimizer.wait_for_weights()

    def _after_weights_change(self) -> None:
        if self._model.tower_slots:
            self._model.tower.clear_cache()
        if self._quantizers:
            self._wait_for_weights()
            self._quantizers.update_weight_ranges()

    def _expect_gradients(self, call: str) -> None:
        if not self._backward_calls:
            raise UserError(f"{call}() needs the gradients of a forward_backward()")

    def _dropout_seed(self, earlier_calls: int) -> tuple[int, ...]:
        """Dropout depends only on the update and the rank. Ranks that hold the same activations get the same seed."""
        parallel = self._spec.parallel
        seed = self._spec.seed, self.update_count, ranks.rank() // (1 if parallel.sequence else parallel.tp)
        return (*seed, earlier_calls) if earlier_calls else seed

    def _head_request(
        self, packed: PackedBatch, temperature: float, entropy: bool, teacher: Teacher | None
    ) -> HeadRequest:
        softmax = self._passes.softmax(temperature, entropy)
        if teacher is None:
            return HeadRequest(softmax)
        run_teacher = partial(Engine._run_as_teacher, teacher.model, packed, temperature, teacher.reverse)
        return HeadRequest(softmax, run_teacher)

    def _run_as_teacher(
        self, packed: PackedBatch, temperature: float, reverse: bool, trees: list[PrefixTree]
    ) -> list[TeacherOutputs]:
        with self._on_device():
            return self._passes.runner.run_teacher(
                self._model.chunks, self._passes.softmax(temperature), reverse, trees, self._passes.tower_for(packed)
            )

    # These do nothing without `offload_when_idle`.

    @contextmanager
    def _on_device(self, training: bool = False) -> Iterator[None]:
        self._return_to_device(training)
        yield
        self._leave_device()

    def _return_to_device(self, training: bool = False) -> None:
        if self._idle:
            self._idle.restore(training)

    def _leave_device(self) -> None:
        if self._idle and not self._backward_calls:
            self._wait_for_weights()
            self._idle.release(self._optimizer if self._has_optimizer else None)
