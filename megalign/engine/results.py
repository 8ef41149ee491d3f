"""Send a pass's results from the ranks that computed them to every rank, in one tensor and one synchronisation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from megalign.data.sample import Group, flatten_groups
from megalign.engine.loss import Outputs
from megalign.platform import ranks
from megalign.platform.device import device, on_device

PER_SAMPLE = "scores"
"""The one output that has a value for each sample. The others have one for each scored token."""


def _summed_over_ranks(tensor: Tensor) -> Tensor:
    if ranks.world_size() > 1:
        dist.all_reduce(tensor)
    return tensor.cpu()


class MetricSums:
    """Adds up metrics over microbatches and ranks. Only the last stage runs the loss, so only it knows their names."""

    def __init__(self) -> None:
        self.names: list[str] = []
        """Every name that any rank has reported so far. The list is the same on all the ranks."""

    def __call__(self, local_terms: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
        """Return each metric's sum. Every rank calls this with its own terms, each a tensor of one element."""
        terms = defaultdict(list)
        for name, term in local_terms:
            terms[name].append((on_device(term) if term.is_cpu else term).double().reshape(()))
        sums = {name: torch.stack(each).sum() for name, each in terms.items()}
        zero = torch.zeros((), dtype=torch.float64, device=device())
        while True:
            new_names = [name for name in sums if name not in self.names]
            flags = on_device(np.array([len(new_names), *(name in sums for name in self.names)], np.float64))
            values = torch.stack([zero, *(sums.get(name, zero) for name in self.names)])
            # The first column counts the names that some rank does not know. If there are any, share them and retry.
            (unknown, *reported), (_, *totals) = _summed_over_ranks(torch.stack([flags, values])).tolist()
            if not unknown:
                return {name: total for name, total, count in zip(self.names, totals, reported, strict=True) if count}
            self.names += dict.fromkeys(name for part in ranks.gather(new_names) for name in part)


@dataclass(frozen=True)
class OutputLayout:
    """The sizes from which every rank works out where each sample's outputs are."""

    first_samples: list[int]
    """The index of each group's first sample, followed by the number of samples."""
    scored: NDArray[np.int64]
    """The number of scored tokens in each sample, [samples]."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "OutputLayout":
        scored = np.array([sample.scored for sample in flatten_groups(groups)], np.int64)
        return cls(list(accumulate(map(len, groups), initial=0)), scored)


class OutputTable:
    """The outputs of all of a call's samples in one flat tensor, output after output and sample after sample."""

    def __init__(self, layout: OutputLayout, names: Sequence[str]) -> None:
        self.first_samples, scored = layout.first_samples, layout.scored
        self.counts = {name: np.ones_like(scored) if name == PER_SAMPLE else scored for name in names}
        lengths = np.concatenate(list(self.counts.values()))
        self.starts = dict(zip(names, (lengths.cumsum() - lengths).reshape(len(names), -1), strict=True))
        self.flat = torch.zeros(int(lengths.sum()), device=device())

    def add(self, indices: list[int], outputs: Outputs) -> None:
        """Store the outputs of the microbatch that has the groups with these indices."""
        samples = np.concatenate([np.arange(*self.first_samples[index : index + 2]) for index in indices])
        for name, padded in vars(outputs).items():
            padded = padded[:, None] if name == PER_SAMPLE else padded
            rows, columns = np.nonzero(np.arange(padded.shape[1]) < self.counts[name][samples, None])
            positions = on_device(self.starts[name][samples[rows]] + columns)
            self.flat.index_copy_(0, positions, padded[on_device(rows), on_device(columns)].float())

    def gather(self) -> None:
        """Add the other ranks' outputs, and move the table to the CPU. Every rank must call this."""
        self.flat = _summed_over_ranks(self.flat)

    def concatenated(self) -> Outputs:
        """Return each output for all the samples, as one view of the table."""
        sizes = [int(counts.sum()) for counts in self.counts.values()]
        return Outputs(**dict(zip(self.counts, self.flat.split(sizes), strict=True)))

    def by_sample(self) -> list[Outputs]:
        """Return a copy of each sample's outputs."""
        flat = self.flat
        outputs = [dict[str, Tensor]() for _ in range(self.first_samples[-1])]
        for name, counts in self.counts.items():
            for sample_outputs, start, count in zip(outputs, self.starts[name].tolist(), counts.tolist(), strict=True):
                sample_outputs[name] = (flat[start] if name == PER_SAMPLE else flat[start : start + count]).clone()
        return [Outputs(**sample_outputs) for sample_outputs in outputs]
