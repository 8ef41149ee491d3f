"""Search the parallel layouts of a number of GPUs for those that fit, and rank them by speed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from megalign.bridge.layout import check_blocks, check_layout, divisors, tp_sizes
from megalign.bridge.settings import Parallel
from megalign.config.run import RunConfig
from megalign.engine.cost import PROCESS_BYTES, CostEstimate
from megalign.engine.packing import round_up_for_interleaving
from megalign.engine.sizing import USABLE, choose_size
from megalign.engine.workload import TowerWorkload, Workload
from megalign.errors import UserError
from megalign.hf.architecture import Architecture
from megalign.training.memory import GIB, describe_workload

ROW_TOKENS = 4096
"""The assumed length of a row, if neither `data.max_length` nor `train.microbatch_tokens` is a number."""

# Round figures for an H100 cluster, per second.
FLOPS_PER_SECOND, INTRA_NODE_BANDWIDTH, INTER_NODE_BANDWIDTH, CPU_BANDWIDTH = 400e12, 200e9, 25e9, 25e9
OVERHEAD_TOKENS = 256
"""The fixed overhead of a microbatch, in tokens, so that ever smaller microbatches do not look free."""


@dataclass(frozen=True)
class Cluster:
    gpus: int
    memory: float
    """The bytes of memory in each GPU."""
    node: int
    """The number of GPUs in a node."""
    host_memory: float = math.inf
    """The bytes of CPU memory in each node."""


@dataclass(frozen=True)
class LayoutSearch:
    run: RunConfig
    model: Architecture
    cluster: Cluster
    extra_models: Mapping[str, Architecture] = field(default_factory=dict)
    """The recipe's other models by role. One that is left out is taken to have the policy's layers."""
    tower: TowerWorkload | None = None
    """The vision tower, if the run has images."""

    @property
    def row_tokens(self) -> int:
        """The tokens in a row, assuming that it has the maximum length and shares no prefix."""
        run, given = self.run, self.run.train.microbatch_tokens
        answer = run.rollout.max_new_tokens if run.online else 0
        if run.data.max_length is None:
            return max(ROW_TOKENS if given == "auto" else given, answer)
        return run.data.max_length * (2 if run.requirements.rows in ("pair", "ranking") else 1) + answer

    def costs(self) -> list[CostEstimate]:
        """Estimate every layout that the models allow, whether or not it fits, and return the fastest first.

        A key that the user has set keeps its value in all of them.
        """
        run, train = self.run, self.run.train
        gpus, memory = self.cluster.gpus, self.cluster.memory
        work = describe_workload(run, self.model, True, gpus, self.row_tokens, self.extra_models, memory)
        work = replace(work, tower=self.tower)
        if run.online and run.rollout.colocated:
            self._check_servers(work)
        recomputes = [train.recompute] if "recompute" in train.model_fields_set else [False, True]
        offloads = [run.optim.offload] if "offload" in run.optim.model_fields_set else [False, True]
        costs = [self._estimate(work, *choice) for choice in product(self._layouts(work), recomputes, offloads)]
        # Offloading comes last, since the speed of the host's optimizer step is unknown.
        return sorted(costs, key=lambda cost: (cost.offload, self.seconds(cost)))

    def _check_servers(self, work: Workload) -> None:
        """Refuse colocated servers that do not divide a node, or whose share of the GPUs cannot hold the weights."""
        server, node = self.run.rollout.server, min(self.cluster.gpus, self.cluster.node)
        if node % server.tp:
            raise UserError(f"rollout.server.tp={server.tp} does not divide the {node} GPUs of a node")
        weights = sum(map(math.prod, self.model.shapes.values())) * work.element_bytes / server.tp
        if weights >= (share := server.memory * self.cluster.memory):
            raise UserError(
                f"a server's weights take {weights / GIB:.1f} GiB of each GPU, and rollout.server.memory="
                f"{server.memory:g} gives it {share / GIB:.1f}: raise that key, or rollout.server.tp"
            )

    def _estimate(self, work: Workload, parallel: Parallel, recompute: bool, offload: bool) -> CostEstimate:
        """Estimate a step with the microbatches that `train` would make."""
        train = self.run.train
        rows = math.ceil(train.batch_size * self.run.rollout.samples / (parallel.dp or 1))
        cost = CostEstimate(work, parallel, 0, recompute=recompute, offload=offload, step_tokens=rows * self.row_tokens)
        given = train.microbatch_tokens, train.max_microbatch_tokens
        size = choose_size(*given, lambda tokens: replace(cost, tokens=tokens), self.cluster.memory)
        count = max(math.ceil(rows / max(1, size.tokens // self.row_tokens)), min(rows, parallel.pp))
        count = round_up_for_interleaving(count, parallel.pp) if parallel.vpp > 1 else count
        return replace(
            cost, tokens=math.ceil(rows / count) * self.row_tokens, microbatches=count, token_budget=size.tokens
        )

    def host_memory(self, cost: CostEstimate) -> float:
        """Return the bytes of host memory that one node needs."""
        server = PROCESS_BYTES if self.run.online and self.run.rollout.colocated else 0
        return (cost.host_memory() + server) * min(self.cluster.gpus, self.cluster.node)

    def fits(self, cost: CostEstimate) -> bool:
        return (
            cost.peak_memory.total <= USABLE * self.cluster.memory
            and self.host_memory(cost) <= self.cluster.host_memory
        )

    def fitting(self, costs: list[CostEstimate], limit: int) -> list[CostEstimate]:
        """Return the first `limit` estimates that fit, with only one for each choice of tp, pp, cp, ep and dp."""
        best: dict[object, CostEstimate] = {}
        for cost in costs:
            split = cost.parallel.model_copy(update={"vpp": 1})
            if len(best) < limit and split not in best and self.fits(cost):
                best[split] = cost
        return list(best.values())

    def seconds(self, cost: CostEstimate) -> float:
        """Estimate the seconds of a step's passes. Generation and rewards are left out."""
        model, parallel = self.model, cost.parallel
        attention = (
            model.attention_cost() * self.row_tokens / (4 if self.run.requirements.rows in ("pair", "ranking") else 2)
        )
        layer = model.active_parameters / len(model.layers) * (1 + attention)
        loads = [layer * sum(map(len, cost.stages(rank))) for rank in (0, parallel.pp - 1)]
        weights = max(loads[0], loads[1] + model.vocab_size * model.hidden_size)
        tokens = (cost.tokens / parallel.cp / parallel.tp + OVERHEAD_TOKENS) * cost.microbatches
        # A backward pass is two forward passes of work, or one where LoRA freezes the weights.
        work = cost.work
        training = (2 if work.adapters else 3) + (1 if cost.recompute else 0)
        passes: float = training + (1 if work.reference else 0)
        for others, count in [(work.teachers, 1), (work.other_trained, training + 1)]:
            passes += count * sum(other.model.active_parameters for other in others) / model.active_parameters
        compute = 2 * passes * weights * tokens / FLOPS_PER_SECOND
        # Ranks are numbered tp first, then cp, dp and pp, and a group that fits a node lies in one.
        spans = {"tp": parallel.tp, "cp": parallel.tp * parallel.cp, "ep": parallel.ep}
        spans |= {"dp": self.cluster.gpus // parallel.pp, "pp": self.cluster.gpus}
        communication = {
            kind: size / (INTRA_NODE_BANDWIDTH if spans[kind] <= self.cluster.node else INTER_NODE_BANDWIDTH)
            for kind, size in cost.traffic.items()
        }
        # The data-parallel communication overlaps with the first and the last microbatch.
        overlapped = compute / cost.microbatches if parallel.overlap else 0.0
        exposed = max(0.0, communication.pop("dp") - overlapped)
        pipeline = (compute + sum(communication.values())) / (1 - cost.bubble)
        return pipeline + exposed + cost.idle_bytes(0) / CPU_BANDWIDTH + self._tower_seconds()

    def _tower_seconds(self) -> float:
        """Estimate the time in the vision towers. All the ranks share a step's images, whatever the layout."""
        if not (tower := self.tower):
            return 0.0
        patches = (tower.step_tokens or 0) * tower.architecture.patches_per_token / self.cluster.gpus
        # An encoder that learns computes most images again for its backward pass, which is two passes of work.
        weights = tower.held_parameters + (3 * tower.parameters if tower.train == "all" else 0)
        return 2 * weights * patches / FLOPS_PER_SECOND

    def _layouts(self, work: Workload) -> Iterator[Parallel]:
        """Yield each layout that all the run's models allow. If there is none, raise the first refusal."""
        given, gpus = self.run.parallel, self.cluster.gpus
        choices = {
            "tp": [size for size in tp_sizes(self.model) if min(gpus, self.cluster.node) % size == 0],
            "pp": [size for size in divisors(gpus) if size <= len(self.model.layers)],
            "vpp": [1, 2, 4],
            "cp": [size for size in divisors(gpus) if size <= 16],
            "ep": divisors(self.model.experts.count) if self.model.experts else [1],
        }
        choices |= {key: [getattr(given, key)] for key in choices.keys() & given.model_fields_set}
        models = [(each.model, each.adapters) for each in (work, *work.teachers, *work.other_trained)]
        any_experts = any(model.experts for model, _ in models)
        found, refusal = False, None
        for sizes in product(*choices.values()):
            try:
                parallel = given.model_copy(update=dict(zip(choices, sizes, strict=True))).for_world_size(gpus)
                for model, adapters in models:
                    check_layout(model, parallel, adapters, other_model_has_experts=any_experts)
                check_blocks(self.model, self.run.quantize.format, parallel.tp)
            except UserError as error:
                refusal = refusal or error
            else:
                found = True
                yield parallel
        if refusal and not found:
            raise refusal
