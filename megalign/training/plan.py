"""Search the layouts of a number of GPUs for those that fit, and rank them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from megalign.bridge.adapters import Adapters
from megalign.bridge.architecture import Architecture
from megalign.bridge.layout import check_layout, divisors, tp_sizes
from megalign.bridge.settings import Parallel
from megalign.engine.packing import in_rounds
from megalign.errors import UserError
from megalign.training.cost import Cost, Workload
from megalign.training.settings import Run

USABLE = 0.9
"""Of a GPU's memory. The rest is for CUDA's context, NCCL's buffers and fragmentation."""

# Round figures for an H100 cluster, a second. They only put layouts in order.
FLOPS, IN_NODE_BYTES, BETWEEN_NODES_BYTES = 400e12, 200e9, 25e9
SMALL_PASS_TOKENS = 256
"""A pass is taken to cost its tokens and this many more, so that cutting it ever finer does not look free."""


@dataclass(frozen=True)
class Cluster:
    gpus: int
    memory: float
    """Bytes in each GPU."""
    node: int
    """GPUs in a node."""


@dataclass(frozen=True)
class Search:
    run: Run
    model: Architecture
    cluster: Cluster
    teacher: Architecture | None = None

    @property
    def row_tokens(self) -> int:
        """Every row is taken to be as long as it may be, and to share nothing."""
        if self.run.data.max_length is None:
            return self.run.train.microbatch_tokens
        return (
            self.run.data.max_length * (2 if self.run.wants.rows in ("pair", "ranking") else 1)
            + self.run.rollout.max_new_tokens * self.run.online
        )

    def costs(self) -> list[Cost]:
        """Of every layout that the model allows, fitting or not, best first. Keys that the user set stay as set."""
        run, train = self.run, self.run.train
        work = Workload.of(
            run, self.model, 4 if run.precision == "fp32" else 2, True, self.cluster.gpus, self.row_tokens, self.teacher
        )
        recomputes = [train.recompute] if "recompute" in train.model_fields_set else [False, True]
        offloads = [run.optim.offload] if "offload" in run.optim.model_fields_set else [False, True]
        costs = []
        for parallel in self._layouts(work.adapters):
            rows = math.ceil(train.batch_size * run.rollout.samples / (parallel.dp or 1))
            count = max(math.ceil(rows / max(1, train.microbatch_tokens // self.row_tokens)), min(rows, parallel.pp))
            count = in_rounds(count, parallel.pp) if parallel.vpp > 1 else count
            tokens = math.ceil(rows / count) * self.row_tokens
            costs += [Cost(work, parallel, tokens, count, *choice) for choice in product(recomputes, offloads)]
        # Offloading comes last, since neither the host's memory nor its speed is known.
        return sorted(costs, key=lambda cost: (cost.offload, self.seconds(cost)))

    def fitting(self, costs: list[Cost], most: int) -> list[Cost]:
        """The first that fit, each split of the ranks once."""
        found: dict[object, Cost] = {}
        for cost in costs:
            split = cost.parallel.model_copy(update={"vpp": 1})
            if len(found) < most and split not in found and cost.fullest.total <= USABLE * self.cluster.memory:
                found[split] = cost
        return list(found.values())

    def seconds(self, cost: Cost) -> float:
        """A rough time for a step."""
        model, parallel = self.model, cost.parallel
        attention = model.attention_cost() * self.row_tokens / (4 if self.run.wants.rows in ("pair", "ranking") else 2)
        layer = model.active_weights / len(model.layers) * (1 + attention)
        loads = [layer * sum(map(len, cost.stages(rank))) for rank in (0, parallel.pp - 1)]
        weights = max(loads[0], loads[1] + model.vocab_size * model.hidden_size)
        tokens = (cost.tokens / parallel.cp / parallel.tp + SMALL_PASS_TOKENS) * cost.microbatches
        compute = 2 * (3 + cost.recompute) * weights * tokens / FLOPS
        # Ranks are numbered tp first, then cp, dp and pp, and a group that fits a node lies in one.
        spans = {"tp": parallel.tp, "cp": parallel.tp * parallel.cp, "ep": parallel.ep}
        spans |= {"dp": self.cluster.gpus // parallel.pp, "pp": self.cluster.gpus}
        waits = {
            kind: size / (IN_NODE_BYTES if spans[kind] <= self.cluster.node else BETWEEN_NODES_BYTES)
            for kind, size in cost.traffic.items()
        }
        # The replicas' exchange hides behind the first and the last microbatch.
        exposed = max(0.0, waits.pop("dp") - parallel.overlap * compute / cost.microbatches)
        return (compute + sum(waits.values())) / (1 - cost.bubble) + exposed

    def _layouts(self, adapters: Adapters | None) -> Iterator[Parallel]:
        given, gpus = self.run.parallel, self.cluster.gpus
        choices = {
            "tp": [size for size in tp_sizes(self.model) if size <= self.cluster.node],
            "pp": [size for size in divisors(gpus) if size <= len(self.model.layers)],
            "vpp": [1, 2, 4],
            "cp": [size for size in divisors(gpus) if size <= 16],
            "ep": divisors(self.model.experts.count) if self.model.experts else [1],
        }
        choices |= {key: [getattr(given, key)] for key in choices.keys() & given.model_fields_set}
        models = [(self.model, adapters), *([(self.teacher, None)] if self.teacher else [])]
        any_experts, found, refusal = any(model.experts for model, _ in models), False, None
        for sizes in product(*choices.values()):
            try:
                parallel = given.model_copy(update=dict(zip(choices, sizes, strict=True))).spread_over(gpus)
                for model, own in models:
                    check_layout(model, parallel, own, beside_experts=any_experts)
            except UserError as error:
                refusal = refusal or error
            else:
                found = True
                yield parallel
        if refusal and not found:
            raise refusal
