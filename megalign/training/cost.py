"""What a layout costs each rank, by arithmetic on a model's shapes: memory, traffic and idle time."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from megalign.bridge.adapters import Adapters, all_shapes, learns
from megalign.bridge.architecture import EMBEDDING, HEAD, Architecture, Layer, is_expert, layer_of
from megalign.bridge.layout import padded_vocabulary, stage_layers
from megalign.bridge.settings import Parallel
from megalign.platform.device import GPU_CHUNK_ELEMENTS, HOST_CHUNK_ELEMENTS
from megalign.training.settings import Run


@dataclass(frozen=True)
class Workload:
    model: Architecture
    adapters: Adapters | None
    element: int
    """Bytes in a weight or an activation."""
    reference: bool
    """Whether a frozen model borrows the device for a pass."""
    on_gpu: bool
    generating: float = 0
    """Bytes that an in-process generator holds, while no activations are."""
    critic: bool = False
    """It is taken to be as large as the model."""
    teacher: int = 0
    """Its weights, which are taken to be shared out evenly."""

    @classmethod
    def of(
        cls,
        run: Run,
        model: Architecture,
        element: int,
        on_gpu: bool,
        ranks: int,
        tokens: int,
        teacher: Architecture | None = None,
    ) -> "Workload":
        """`tokens` is the length of a sample."""
        reference = run.wants.reference and getattr(run.recipe, "kl", 1) > 0
        answers = min(run.rollout.batch_size, math.ceil(run.train.batch_size * run.rollout.samples / ranks))
        cache = answers * tokens * len(model.layers) * model.key_value_heads * (model.head_width + model.value_width)
        generates = (run.online and not run.rollout.urls) or bool(run.wants.trace)
        generating = (sum(map(math.prod, model.shapes.values())) + cache) * element * generates
        return cls(
            model,
            Adapters.of(run.lora, model, run.seed),
            element,
            reference,
            on_gpu,
            generating,
            bool(run.critic and not run.critic.url),
            sum(map(math.prod, teacher.shapes.values())) if teacher else 0,
        )

    @cached_property
    def tally(self) -> dict[object, Counter[tuple[str, bool]]]:
        """For each layer, the embedding and the head: elements, by how ranks share them and whether they learn."""
        tally: dict[object, Counter[tuple[str, bool]]] = {}
        for name, shape in all_shapes(self.model, self.adapters).items():
            trained = learns(name, self.adapters)
            whole = "_proj" not in name or "_a_proj" in name or name.endswith("o_proj.bias")
            kind = "vocabulary" if name in (EMBEDDING, HEAD) else "whole" if whole else "split"
            place = EMBEDDING if name == EMBEDDING else HEAD if layer_of(name) is None else layer_of(name)
            tally.setdefault(place, Counter())["expert" if is_expert(name) else kind, trained] += math.prod(shape)
        return tally


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    """The peak of all else that a step allocates."""

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Cost:
    work: Workload
    parallel: Parallel
    tokens: int
    """In a microbatch."""
    microbatches: int
    """Of one replica in one step."""
    recompute: bool = False
    offload: bool = False

    @cached_property
    def memory(self) -> list[Memory]:
        """By pipeline rank."""
        return [self._memory(rank) for rank in range(self.parallel.pp)]

    @property
    def fullest(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.total)

    @property
    def bubble(self) -> float:
        """The share of a step for which a pipeline rank waits."""
        waiting = (self.parallel.pp - 1) / self.parallel.vpp
        return waiting / (waiting + self.microbatches)

    @cached_property
    def traffic(self) -> dict[str, float]:
        """Bytes that a rank sends in a step, by kind of parallelism."""
        model, parallel, element = self.work.model, self.parallel, self.work.element
        tokens, layers = self.tokens * self.microbatches / parallel.cp, len(model.layers) / parallel.pp
        sparse = sum(layer.sparse for layer in model.layers) / parallel.pp
        row, forwards = model.hidden_size * element, 1 + self.recompute
        keys = model.key_value_heads * (model.head_width + model.value_width) / parallel.tp
        # Of each block with split weights: two exchanges a pass, and one more gather for its weight's gradient.
        blocks = 2 * layers - (sparse if model.experts and not model.experts.shared_width else 0)
        exchanges = 2 * forwards + 2 + parallel.sequence
        dense, expert = self._elements(0, learning=True)
        return {
            "tp": blocks * exchanges * tokens * row * _others(parallel.tp),
            "cp": layers * tokens * keys * (parallel.cp - 1) * ((forwards + 1) * element + 4),
            "ep": sparse * 2 * (forwards + 1) * self._routed * tokens * row / self._sequence * _others(parallel.ep),
            "pp": 2 * parallel.vpp * tokens * row / self._sequence * (parallel.pp > 1),
            "dp": (4 + element) * (dense * _others(self._replicas) + expert * _others(self._expert_replicas)),
        }

    @property
    def _sequence(self) -> int:
        return self.parallel.tp if self.parallel.sequence else 1

    @property
    def _replicas(self) -> int:
        return self.parallel.cp * (self.parallel.dp or 1)

    @property
    def _expert_replicas(self) -> int:
        return self._replicas * self.parallel.tp // self.parallel.ep

    @property
    def _routed(self) -> int:
        return self.work.model.experts.active if self.work.model.experts else 0

    def stages(self, rank: int) -> list[range]:
        return stage_layers(len(self.work.model.layers), self.parallel.pp * self.parallel.vpp)[rank :: self.parallel.pp]

    def _elements(self, rank: int, learning: bool) -> tuple[float, float]:
        """A pipeline rank's weights outside experts and in them: those that learn, or all."""
        model, parallel, last = self.work.model, self.parallel, rank == self.parallel.pp - 1
        places: list[object] = [number for stage in self.stages(rank) for number in stage]
        places += [EMBEDDING] * (rank == 0 or (last and model.tie_word_embeddings)) + [HEAD] * last
        padding = padded_vocabulary(model, parallel.tp) / model.vocab_size
        shares = {"whole": 1, "split": 1 / parallel.tp, "vocabulary": padding / parallel.tp, "expert": 1 / parallel.ep}
        counts = [0.0, 0.0]
        for place in places:
            for (kind, trained), count in self.work.tally[place].items():
                counts[kind == "expert"] += count * shares[kind] * (trained or not learning)
        return counts[0], counts[1]

    def _memory(self, rank: int) -> Memory:
        element, (dense, expert) = self.work.element, self._elements(rank, learning=True)
        # Two moments, and below fp32 a master weight.
        state = 0 if self.offload and self.work.on_gpu else 8 + 4 * (element < 4)
        reference = (dense + expert) * element * (self.work.reference and not self.work.adapters)
        models, peak = 1 + self.work.critic, max(self._peak(rank), self.work.generating)
        teacher = self.work.teacher / (self.parallel.tp * self.parallel.pp)
        return Memory(
            weights=(models * sum(self._elements(rank, learning=False)) + teacher) * element,
            gradients=models * 4 * (dense + expert),
            optimizer=models * state * (dense / self._replicas + expert / self._expert_replicas),
            # A GPU holds the reference only while it holds no activations. The host holds it all the time.
            activations=max(peak, reference) if self.work.on_gpu else peak + reference,
        )

    def _peak(self, rank: int) -> float:
        model, parallel, element = self.work.model, self.parallel, self.work.element
        tokens, stages = self.tokens / parallel.cp, self.stages(rank)
        kept = [self._kept(model.layers[number]) for stage in stages for number in stage]
        row = model.hidden_size * element
        stage = (len(kept) * row / self._sequence if self.recompute else sum(kept)) / parallel.vpp
        # Forward passes that are still waiting for their backward pass, with the first of those under way.
        ahead = (
            parallel.pp - rank if parallel.vpp == 1 else 2 * (parallel.pp - rank) - 1 + (parallel.vpp - 1) * parallel.pp
        )
        held = min(ahead, self.microbatches * parallel.vpp) * (stage + row / self._sequence)
        widest = max(model.mlp_width / parallel.tp, model.hidden_size)
        layer = tokens * (max(kept) * self.recompute + 4 * widest * element)
        # The head's gradient waits whole, beside one chunk of logits and their gradient.
        vocabulary = model.vocab_size / parallel.tp
        chunk = min(GPU_CHUNK_ELEMENTS if self.work.on_gpu else HOST_CHUNK_ELEMENTS, vocabulary * tokens)
        table = vocabulary * row * any(learns(name, self.work.adapters) for name in (EMBEDDING, HEAD))
        if rank < parallel.pp - 1:
            return tokens * held + max(layer, table * (rank == 0))
        head = tokens * (3 * row + 4 * model.hidden_size) + 12 * chunk
        return tokens * held + (table + max(layer, head) if model.tie_word_embeddings else max(layer, table + head))

    def _kept(self, layer: Layer) -> float:
        """Bytes that a layer keeps for its backward pass, for each token of its context-parallel rank."""
        model, tp, element = self.work.model, self.parallel.tp, self.work.element
        hidden = model.hidden_size / self._sequence
        queries, outputs = (model.heads * width / tp for width in (model.head_width, model.value_width))
        keys, values = (model.key_value_heads * width / tp for width in (model.head_width, model.value_width))
        # A fused norm keeps its input. Gemma's, and a CPU's in bf16, keep it in fp32, and on a CPU the result too.
        fused = not model.offset_norms and (self.work.on_gpu or element == 4)
        norm = element if fused else 4 if self.work.on_gpu else 8
        normed = 2 * (model.pre_norms + model.post_norms) * hidden + (queries + keys) * bool(model.qk_norm)
        plain = queries + keys + values + outputs + 2 * hidden * model.pre_norms + values * bool(model.qk_norm)
        if model.latent:
            ranks = ((model.latent.query_rank or 0) + model.latent.key_value_rank) / self._sequence
            normed, plain = normed + ranks, plain + ranks
        # A gated MLP keeps both projections and their product, and more if its activation is not fused.
        copies = 3 if model.activation == "silu" else 4
        if layer.sparse and (experts := model.experts):
            routed = model.hidden_size + (8 if experts.clamped_glu else copies) * experts.width
            plain += experts.active * routed / self._sequence + copies * experts.shared_width / tp
        else:
            plain += copies * model.mlp_width / tp
        if self.work.adapters:
            # Each adapter on a layer's input gathers that input for itself, and dropout keeps a copy for each.
            plain += 5 * model.hidden_size * (self._sequence > 1 or self.work.adapters.dropout > 0)
        return normed * norm + plain * element


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks
