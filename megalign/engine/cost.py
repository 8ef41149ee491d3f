"""Estimate from a model's shapes what a layout costs each rank: memory, communication and the pipeline bubble."""

from dataclasses import dataclass, replace
from functools import cached_property

from megalign.bridge.adapters import is_trainable
from megalign.bridge.layout import padded_vocabulary, stage_layers
from megalign.bridge.settings import Parallel
from megalign.engine.workload import Workload
from megalign.hf.architecture import (
    EMBEDDING,
    LM_HEAD,
    AttentionConfig,
    LayerConfig,
)
from megalign.hf.vision.tower import GPU_TRAINING_BATCH_BYTES
from megalign.platform.device import (
    GPU_HEAD_COLUMNS,
    GPU_KEPT_LOGITS_BYTES,
    HOST_CHUNK_ELEMENTS,
    HOST_KEPT_LOGITS_BYTES,
)

MANY_MICROBATCHES = 1024
"""A number of microbatches that fills any pipeline."""
PROCESS_BYTES = 4 * 2**30
"""An allowance for a rank's libraries and its CUDA context in host memory."""


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank holds."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    """The peak of everything else that a step allocates."""

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class CostEstimate:
    """The estimated cost of one training step of a workload under a parallel layout."""

    work: Workload
    parallel: Parallel
    tokens: int
    """The tokens in one microbatch."""
    microbatches: int = MANY_MICROBATCHES
    """The microbatches that one data-parallel replica runs in a step."""
    recompute: bool = False
    offload: bool = False
    step_tokens: float | None = None
    """The tokens of one replica in one step, if its microbatches are not all full."""
    token_budget: int | None = None
    """The tokens up to which a microbatch may be filled, if that is not `tokens`."""

    @cached_property
    def memory(self) -> list[Memory]:
        """The memory of each pipeline rank."""
        return [self._memory(rank) for rank in range(self.parallel.pp)]

    @property
    def peak_memory(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.total)

    @property
    def bubble(self) -> float:
        """The fraction of a step for which a pipeline rank is idle."""
        waiting = (self.parallel.pp - 1) / self.parallel.vpp
        return waiting / (waiting + self.microbatches)

    @cached_property
    def traffic(self) -> dict[str, float]:
        """The bytes that a rank sends in a step, for each kind of parallelism."""
        model, parallel, element_bytes = self.work.model, self.parallel, self.work.element_bytes
        tokens = self.tokens * self.microbatches / parallel.cp
        parts = sum(bool(layer.attention) + layer.recurrent + layer.has_mlp for layer in model.layers) / parallel.pp
        sparse = sum(layer.sparse for layer in model.layers) / parallel.pp
        token_bytes = model.hidden_size * element_bytes
        forwards = 2 if self.recompute else 1
        # Attention gathers the keys and values of every token. A recurrent layer exchanges its inputs and outputs.
        keys = sum(self._key_value_heads(each) * (each.head_dim + each.value_head_dim) for each in model.attentions)
        exchanged = 0.0
        if sizes := model.recurrent:
            width = (sum(sizes.conv_sections) + sizes.heads * sizes.value_dim) / parallel.tp
            exchanged = sum(layer.recurrent for layer in model.layers) * width * _ring_fraction(parallel.cp)
        context = (
            keys * (parallel.cp - 1) * ((forwards + 1) * element_bytes + 4) + exchanged * (forwards + 1) * element_bytes
        )
        # A tensor-parallel block has two collectives a pass. Sequence parallelism adds one for its weight's gradient.
        blocks = parts - (sparse if model.experts and not model.experts.shared_width else 0)
        collectives = 2 * forwards + (3 if parallel.sequence else 2)
        dense, expert = self._elements(0, trainable_only=True)
        dense += self._trained_in_tower
        return {
            "tp": blocks * collectives * tokens * token_bytes * _ring_fraction(parallel.tp),
            "cp": tokens * context / parallel.pp,
            "ep": sparse
            * 2
            * (forwards + 1)
            * self._active_experts
            * tokens
            * token_bytes
            / self._sequence_shards
            * _ring_fraction(parallel.ep),
            "pp": 2 * parallel.vpp * tokens * token_bytes / self._sequence_shards if parallel.pp > 1 else 0.0,
            "dp": (4 + element_bytes)
            * (dense * _ring_fraction(self._replicas) + expert * _ring_fraction(self._expert_replicas)),
        }

    def _key_value_heads(self, layer: AttentionConfig) -> float:
        """Return the key-value heads on a tensor-parallel rank. Ranks that share a head each hold all of it."""
        return max(1, layer.key_value_heads / self.parallel.tp)

    @property
    def _sequence_shards(self) -> int:
        return self.parallel.tp if self.parallel.sequence else 1

    @property
    def _replicas(self) -> int:
        return self.parallel.cp * (self.parallel.dp or 1)

    @property
    def _expert_replicas(self) -> int:
        return self._replicas * self.parallel.tp // self.parallel.ep

    @property
    def _active_experts(self) -> int:
        return self.work.model.experts.active if self.work.model.experts else 0

    def stages(self, rank: int) -> list[range]:
        """Return the layers of each virtual stage on a pipeline rank."""
        return self._all_stages[rank :: self.parallel.pp]

    @cached_property
    def _all_stages(self) -> list[range]:
        return stage_layers(len(self.work.model.layers), self.parallel.pp * self.parallel.vpp)

    def _elements(self, rank: int, trainable_only: bool) -> tuple[float, float]:
        """Count a pipeline rank's parameters outside the experts, and those in the experts."""
        parallel, cache = self.parallel, self.work.count_cache
        key = parallel.tp, parallel.pp, parallel.vpp, parallel.ep, rank, trainable_only
        if key not in cache:
            cache[key] = self._count_elements(rank, trainable_only)
        return cache[key]

    def _count_elements(self, rank: int, trainable_only: bool) -> tuple[float, float]:
        model, parallel, last = self.work.model, self.parallel, rank == self.parallel.pp - 1
        modules: list[object] = [number for stage in self.stages(rank) for number in stage]
        if rank == 0 or (last and model.tie_word_embeddings):
            modules.append(EMBEDDING)
        if last:
            modules.append(LM_HEAD)
        padding = padded_vocabulary(model, parallel.tp) / model.vocab_size
        fractions = {
            "replicated": 1,
            "split": 1 / parallel.tp,
            "vocabulary": padding / parallel.tp,
            "expert": 1 / parallel.ep,
        }
        counts = [0.0, 0.0]
        for module in modules:
            for (kind, trained), count in self.work.parameter_counts[module].items():
                if trained or not trainable_only:
                    counts[1 if kind == "expert" else 0] += count * fractions[kind]
        return counts[0], counts[1]

    def resident_state(self, rank: int) -> Memory:
        """Return what the model itself holds between its passes."""
        element_bytes = self.work.element_bytes
        dense, expert = self._elements(rank, trainable_only=True)
        optimizer = 0 if self.offload and self.work.on_gpu else self.optimizer_bytes(rank)
        return Memory(
            sum(self._elements(rank, trainable_only=False)) * element_bytes, 4 * (dense + expert), optimizer, 0
        )

    def sharded_elements(self, rank: int, trainable_only: bool) -> float:
        """Count a pipeline rank's parameters once they are sharded over the data-parallel ranks."""
        dense, expert = self._elements(rank, trainable_only)
        return dense / self._replicas + expert / self._expert_replicas

    def optimizer_bytes(self, rank: int) -> float:
        """Return the bytes of Adam's two moments, and of the master weights unless the model is in fp32."""
        return self.work.optimizer_element_bytes * self.sharded_elements(rank, trainable_only=True)

    def _estimates(self, others: tuple[Workload, ...]) -> list["CostEstimate"]:
        """Return the estimates of other models that run in the same layout."""
        return [replace(self, work=work, offload=False) for work in others]

    def _memory(self, rank: int) -> Memory:
        work = self.work
        # What is idle waits in host memory, which is the same memory on a CPU.
        idle = 0 if work.on_gpu else self.idle_bytes(rank)
        peaks = [self.training_peak(rank)]
        if work.reference and not work.adapters and (work.on_gpu or self._replicas > 1):
            peaks.append(self.resident_state(rank).weights + self.forward_peak(rank))
        for other in self._estimates(work.other_trained):
            peaks.append(other.training_peak(rank) + (other.resident_state(rank).total if work.on_gpu else 0))
        for teacher in self._estimates(work.teachers):
            # Its hidden states for the whole step, and a copy of its head, wait for the student on the last stage.
            token_bytes = teacher.work.model.hidden_size * work.element_bytes
            head = work.model.vocab_size / self.parallel.tp if work.on_gpu else 0
            tokens = self.tokens * self.microbatches if self.step_tokens is None else self.step_tokens
            saved = (tokens / self.parallel.cp + head) * token_bytes if rank == self.parallel.pp - 1 else 0
            weights = teacher.resident_state(rank).weights if work.on_gpu else 0
            peaks += [saved + weights + teacher.forward_peak(rank), saved + self.training_peak(rank)]
        peak = max(self._peak_with_images(max(peaks)), work.generator_bytes)
        own, tower = self.resident_state(rank), self._tower_state()
        return Memory(
            own.weights + tower.weights,
            own.gradients + tower.gradients,
            own.optimizer + tower.optimizer,
            idle + work.server_bytes + peak + tower.activations,
        )

    @property
    def _trained_in_tower(self) -> int:
        return self.work.tower.trained_parameters if self.work.tower else 0

    @property
    def _feature_elements(self) -> float:
        """The size of the features of a replica's images in one step. Each of its ranks holds them all."""
        if not (tower := self.work.tower):
            return 0
        tokens = max(tower.largest_image, (tower.step_tokens or 0) / (self.parallel.dp or 1))
        return tokens * tower.architecture.levels * tower.architecture.hidden_size

    def _tower_state(self) -> Memory:
        """Return what the vision towers hold between passes. On a CPU, that includes the cache of features."""
        work, trained = self.work, self._trained_in_tower
        weights = work.element_bytes * work.tower.held_parameters if work.tower else 0
        optimizer = work.optimizer_element_bytes * trained / self._replicas
        cache = 0 if work.on_gpu else work.element_bytes * self._feature_elements
        return Memory(weights, 4 * trained, 0 if self.offload and work.on_gpu else optimizer, cache)

    def _peak_with_images(self, language_model_peak: float) -> float:
        """Return the peak bytes of a pass in which the tower runs before the language model, and backward after it."""
        if not (tower := self.work.tower):
            return language_model_peak
        parallel, element_bytes = self.parallel, self.work.element_bytes
        largest = tower.largest_image * tower.architecture.patches_per_token
        kept = call = 0.0
        if tower.train == "all":
            kept = 0 if self.recompute else self.token_budget or self.tokens
        if tower.step_tokens is not None:
            rank_count = parallel.tp * parallel.pp * self._replicas
            own = max(largest, tower.step_tokens * tower.architecture.patches_per_token / rank_count)
            kept = own if tower.train == "projector" else min(own, kept)
            call = min(own, largest + (GPU_TRAINING_BATCH_BYTES / 4 / tower.pixel_elements if self.work.on_gpu else 0))
        # The images whose activations were not kept are computed again, one call of the tower at a time.
        call_bytes = element_bytes * call * (tower.layer_elements + tower.saved_elements)
        features = self._feature_elements * (element_bytes + (0 if tower.train == "none" else 4))
        # Autograd holds the sums of the weights' gradients until the last of the kept calls has added to them.
        summed = tower.trained_parameters + tower.largest_trained - call * tower.saved_elements
        gradients = element_bytes * summed if kept > call else 0
        kept_bytes = element_bytes * kept * tower.saved_elements
        return features + max(kept_bytes + max(language_model_peak, gradients), call_bytes)

    def idle_bytes(self, rank: int) -> float:
        """Return what the reference, a critic and a teacher take on this rank while they do not run."""
        work = self.work
        total = (
            work.element_bytes * self.sharded_elements(rank, trainable_only=True)
            if work.reference and not work.adapters
            else 0
        )
        for other in self._estimates(work.other_trained):
            weights = work.element_bytes * other.sharded_elements(rank, trainable_only=False)
            total += weights + other.optimizer_bytes(rank) if work.on_gpu else other.resident_state(rank).total
        for teacher in self._estimates(work.teachers):
            total += (
                work.element_bytes * teacher.sharded_elements(rank, trainable_only=False)
                if work.on_gpu
                else teacher.resident_state(rank).weights
            )
        return total

    def host_memory(self) -> float:
        """Return the most host memory, in bytes, that a rank with a GPU takes, which is while it saves a checkpoint."""

        def bytes_on(rank: int) -> float:
            trained = self.sharded_elements(rank, trainable_only=True) + self._trained_in_tower / self._replicas
            others = self._estimates(self.work.other_trained)
            snapshot = 12 * (trained + sum(other.sharded_elements(rank, trainable_only=True) for other in others))
            # An offloaded optimizer keeps the weights, the gradients and two moments, all in fp32.
            offloaded = 16 * trained if self.offload else 0
            features = self.work.element_bytes * self._feature_elements
            return PROCESS_BYTES + self.idle_bytes(rank) + snapshot + offloaded + features

        return max(map(bytes_on, range(self.parallel.pp)))

    def _head_bytes(self) -> float:
        """Return the bytes of the head's working tensors: a few copies of its input, and chunks of logits."""
        work, tokens = self.work, self.tokens / self.parallel.cp
        # A chunk's logits and their gradient are still there while the next chunk's are made.
        chunks = 4 if work.teachers and work.on_gpu else 3
        return tokens * work.model.hidden_size * (2 * work.element_bytes + 4) + chunks * self._logit_chunk_bytes()

    def _logit_chunk_bytes(self) -> float:
        work, tokens = self.work, self.tokens / self.parallel.cp
        vocabulary = work.model.vocab_size / self.parallel.tp if work.model.has_lm_head else 0
        if work.on_gpu:
            return work.element_bytes * tokens * min(GPU_HEAD_COLUMNS, vocabulary)
        return 4 * min(HOST_CHUNK_ELEMENTS, vocabulary * tokens)

    def _kept_logits_bytes(self) -> float:
        """Return what the logits that are kept for the backward pass add to `_head_bytes`, if every token is scored."""
        work = self.work
        if self.recompute or work.teachers or not work.model.has_lm_head:
            return 0
        logits = self.tokens / self.parallel.cp * work.model.vocab_size / self.parallel.tp
        kept = min(logits * work.element_bytes, GPU_KEPT_LOGITS_BYTES if work.on_gpu else HOST_KEPT_LOGITS_BYTES)
        # Two of the head's working chunks are among them.
        return max(0, kept - 2 * self._logit_chunk_bytes())

    def _layer_bytes(self) -> float:
        """Return the bytes of the tensors that exist only while one layer runs."""
        model = self.work.model
        widest = max(model.intermediate_size / self.parallel.tp, model.hidden_size)
        return 4 * widest * self.work.element_bytes * self.tokens / self.parallel.cp

    def forward_peak(self, rank: int) -> float:
        """Return the peak bytes of activations in a forward pass without gradients."""
        return max(self._layer_bytes(), self._head_bytes() if rank == self.parallel.pp - 1 else 0)

    def training_peak(self, rank: int) -> float:
        """Return the peak bytes of activations in a forward and backward pass."""
        model, parallel, element_bytes = self.work.model, self.parallel, self.work.element_bytes
        tokens, stages = self.tokens / parallel.cp, self.stages(rank)
        saved = [self._saved_bytes_by_layer[number] for stage in stages for number in stage]
        token_bytes = model.hidden_size * element_bytes
        stage = (len(saved) * token_bytes / self._sequence_shards if self.recompute else sum(saved)) / parallel.vpp
        # Forward passes that are still waiting for their backward pass, with the first of those under way.
        in_flight = (
            parallel.pp - rank if parallel.vpp == 1 else 2 * (parallel.pp - rank) - 1 + (parallel.vpp - 1) * parallel.pp
        )
        per_microbatch = tokens * (stage + token_bytes / self._sequence_shards)
        held = min(in_flight, self.microbatches * parallel.vpp) * per_microbatch
        layer = (tokens * max(saved) if self.recompute else 0) + self._layer_bytes()
        # On a GPU, the embedding's gradient may briefly exist in full, after its microbatch's activations are gone.
        embedding_gradient = (
            model.vocab_size / parallel.tp * token_bytes
            if self.work.on_gpu and rank == 0 and is_trainable(EMBEDDING, self.work.adapters)
            else 0
        )
        head = self._head_bytes() + self._kept_logits_bytes() if rank == parallel.pp - 1 else 0
        return held + max(layer, embedding_gradient - per_microbatch, head)

    @cached_property
    def _saved_bytes_by_layer(self) -> list[float]:
        kinds, kind_of_layer = self.work.layer_kinds
        saved = list(map(self._saved_bytes_per_token, kinds))
        return [saved[kind] for kind in kind_of_layer]

    def _saved_bytes_per_token(self, layer: LayerConfig) -> float:
        """Return the bytes that a layer saves for its backward pass, for each token of its context-parallel rank."""
        model, tp, element_bytes = self.work.model, self.parallel.tp, self.work.element_bytes
        hidden = model.hidden_size / self._sequence_shards
        parts = bool(layer.attention) + layer.recurrent + layer.has_mlp
        # A fused norm keeps its input. On a CPU, Gemma's norms and those in bf16 keep it and the result, in fp32.
        norm_bytes = element_bytes if self.work.on_gpu or (element_bytes == 4 and not model.offset_norms) else 8
        norm_elements = parts * (model.pre_norms + model.post_norms) * hidden
        other_elements = parts * hidden if model.pre_norms else 0
        if attention := layer.attention:
            widths = attention.head_dim, attention.value_head_dim
            queries, outputs = (model.heads * width / tp for width in widths)
            keys, values = (self._key_value_heads(attention) * width for width in widths)
            norm_elements += queries + keys if model.qk_norm or attention.unweighted_qk_norm else 0
            other_elements += queries + keys + values + outputs + (values if model.qk_norm else 0)
            other_elements += 3 * outputs if model.attention_gate else 0
        if model.latent:
            ranks = ((model.latent.query_rank or 0) + model.latent.key_value_rank) / self._sequence_shards
            norm_elements, other_elements = norm_elements + ranks, other_elements + ranks
        if layer.recurrent and (sizes := model.recurrent):
            # It keeps the inputs of the convolution and of the scan, the gate, and the norm's input and output.
            other_elements += (2 * sum(sizes.conv_sections) + 3 * sizes.heads * sizes.value_dim) / tp
        # A gated MLP keeps both projections and their product, and more if its activation is not fused.
        copies = 4 if model.gated_mlp and model.activation != "silu" else 3
        experts = model.experts if layer.sparse else None
        if experts:
            routed = model.hidden_size + (8 if experts.clamped_glu else copies) * experts.width
            other_elements += experts.active * routed / self._sequence_shards + copies * experts.shared_width / tp
        if layer.has_mlp and (not experts or experts.beside_dense_mlp):
            other_elements += copies * model.intermediate_size / tp
        if self.work.adapters and (self._sequence_shards > 1 or self.work.adapters.dropout > 0):
            # Each adapter on a layer's input gathers that input for itself, and dropout keeps a copy for each.
            other_elements += 5 * model.hidden_size
        return norm_elements * norm_bytes + other_elements * element_bytes


def _ring_fraction(ranks: int) -> float:
    """Return the fraction of a tensor that each rank sends in a ring collective over this many ranks."""
    return (ranks - 1) / ranks
