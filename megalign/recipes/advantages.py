"""The arithmetic from rewards to advantages, in fp64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megalign.data.sample import Sample

Numbers = NDArray[Any]


def centred(values: Numbers) -> Numbers:
    """Equal values give exactly 0, which their mean need not be."""
    shifted = values - values[0]
    return shifted - shifted.mean()


def deviation(values: Numbers) -> float:
    """The sample standard deviation, and 0 for one value."""
    return float(np.sqrt(np.square(centred(values)).sum() / max(1, len(values) - 1)))


def whitened(rows: Sequence[Numbers]) -> list[Numbers]:
    """With a mean of 0 and a variance of 1 over all their tokens."""
    flat = np.concatenate(rows)
    return np.split(centred(flat) / np.sqrt(deviation(flat) ** 2 + 1e-8), np.cumsum([len(row) for row in rows])[:-1])


def token_rewards(sample: Sample, reward: float, kl: float) -> Numbers:
    """`reward` at the answer's last token, less `kl` x (log policy - log reference) at each."""
    rewards = np.zeros(sample.scored)
    if kl:
        policy = sample.values.get("old_logprobs", sample.values["sampler_logprobs"])
        rewards -= kl * (policy - sample.values["reference_logprobs"])
    rewards[-1] += reward
    return rewards


def gae(rewards: Numbers, values: Numbers, gamma: float, lam: float) -> Numbers:
    """Generalised advantage estimation (Schulman et al., 2015). Nothing comes after the last token."""
    advantages = rewards + gamma * np.append(values[1:], 0) - values
    for token in reversed(range(len(rewards) - 1)):
        advantages[token] += gamma * lam * advantages[token + 1]
    return advantages
