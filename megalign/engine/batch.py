"""A microbatch as a loss function sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megalign.data.sample import Group, flatten_groups
from megalign.errors import UserError
from megalign.platform.device import on_device


@dataclass(frozen=True)
class Totals:
    """The counts that a loss's means divide by. Usually they cover one whole optimizer step."""

    tokens: int
    """The number of scored tokens."""
    samples: int
    groups: int
    first_tokens: int
    """The number of scored tokens in the groups' first samples, such as the chosen answers of pairs."""
    input_tokens: int
    """The number of all tokens in all branches, scored or not."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Totals":
        samples = flatten_groups(groups)
        return cls(
            tokens=sum(sample.scored for sample in samples),
            samples=len(samples),
            groups=len(groups),
            first_tokens=sum(group[0].scored for group in groups),
            input_tokens=sum(sum(sample.branch_lengths) for sample in samples),
        )


class Batch:
    """The samples of one microbatch, group after group.

    The means divide by the counts of the whole step, so a step's loss is the plain sum of its microbatches' losses.
    """

    def __init__(self, groups: Sequence[Group], totals: Totals, device: torch.device) -> None:
        self._samples = flatten_groups(groups)
        self.group_count = len(groups)
        self._totals = totals
        self._defaults: dict[str, Tensor] = {}
        self._to_device = to_device = torch.as_tensor if device.type == "cpu" else on_device
        counts = [sample.scored for sample in self._samples]
        self.mask = to_device(torch.arange(max(counts)) < torch.tensor(counts)[:, None])
        """True at each scored token and False at the padding, [samples, scored tokens]."""
        self.groups = to_device(torch.tensor([number for number, group in enumerate(groups) for _ in group]))
        """The index of each sample's group in the microbatch, [samples]."""

    def __getitem__(self, name: str) -> Tensor:
        """Return the samples' values of this name: [samples], or [samples, scored tokens] with zeros as padding."""
        if any(name not in sample.values for sample in self._samples):
            if name in self._defaults:
                return self._defaults[name]
            raise UserError(f"the loss reads {name!r}, which some samples do not have")
        values = [torch.tensor(sample.values[name]) for sample in self._samples]
        stacked = pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)
        return self._to_device(stacked)

    def set_default(self, name: str, values: Tensor) -> None:
        """Make `batch[name]` return `values` if the samples have no value of that name."""
        self._defaults[name] = values

    def token_mean(self, values: Tensor) -> Tensor:
        """Sum [samples, scored tokens] `values` without the padding, and divide by the step's scored tokens."""
        _check_shape("token_mean", values, self.mask.shape)
        return values.where(self.mask, 0).sum() / max(1, self._totals.tokens)

    def first_token_mean(self, values: Tensor) -> Tensor:
        """Return the `token_mean` of [samples, scored tokens] `values` over each group's first sample only.

        In a preference pair, that sample is the chosen answer.
        """
        _check_shape("first_token_mean", values, self.mask.shape)
        is_first = self.groups.diff(prepend=self.groups[:1] - 1) > 0
        return values.where(self.mask & is_first[:, None], 0).sum() / max(1, self._totals.first_tokens)

    def sample_mean(self, values: Tensor) -> Tensor:
        """Sum [samples] `values`, and divide by the step's number of samples."""
        _check_shape("sample_mean", values, (len(self._samples),))
        return values.sum() / self._totals.samples

    def group_mean(self, values: Tensor) -> Tensor:
        """Sum [groups] `values`, and divide by the step's number of groups."""
        _check_shape("group_mean", values, (self.group_count,))
        return values.sum() / self._totals.groups


def _check_shape(mean: str, values: Tensor, shape: Sequence[int]) -> None:
    if list(values.shape) != list(shape):
        raise UserError(f"{mean} takes shape {list(shape)} in this microbatch, not {list(values.shape)}")
