"""Kahneman-Tversky Optimization (Ethayarajh et al., 2024). Each answer is labelled desirable or not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from megalign.data.sample import Group, Sample
from megalign.engine.loss import Loss, Outputs
from megalign.recipes.reference import CachedReferenceRecipe
from megalign.recipes.requirements import Requirements
from megalign.settings import Settings

if TYPE_CHECKING:
    from megalign.engine.batch import Batch


class KtoSettings(Settings):
    beta: PositiveFloat = 0.1
    """The factor on the log-ratios, which sets how close the policy stays to the reference. See docs/offline.md#kto."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a desirable answer's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of an undesirable answer's loss."""


class Kto(CachedReferenceRecipe):
    section = KtoSettings
    lr = 1e-6

    @classmethod
    def requirements(cls, settings: Any) -> Requirements:
        return Requirements("verdict", reference=True)

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        kl = self.estimate_kl(groups)
        return [[sample.with_values(kl=kl) for sample in group] for group in self.with_reference(groups)]

    def estimate_kl(self, groups: Sequence[Group]) -> float:
        """Estimate KL(policy || reference) over the whole step, from each prompt with the previous row's answers.

        This is the paper's reference point z_0. A step of one row has no such mismatched pairs, and gets 0.
        """
        if len(groups) < 2:
            return 0.0
        mismatched = [
            [_mismatched_sample(group[0], other) for other in groups[index - 1]] for index, group in enumerate(groups)
        ]
        policy, reference = (self.model.forward(mismatched, weights=each) for each in ("current", "reference"))
        log_ratios = [
            float((current.logprobs - frozen.logprobs).sum()) for current, frozen in zip(policy, reference, strict=True)
        ]
        return max(float(np.mean(log_ratios)), 0.0)

    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        """Return weight * (1 - sigmoid(sign * beta * (log_ratio - kl))). The sign is + for a desirable answer."""
        settings = self.settings
        desirable = batch["label"]
        log_ratio = (out.logprobs - batch["reference_logprobs"]).sum(-1)
        logits = settings.beta * (log_ratio - batch["kl"]) * (2 * desirable - 1)
        weights = desirable * settings.desirable_weight + (1 - desirable) * settings.undesirable_weight
        return Loss(
            batch.sample_mean(weights * (1 - logits.sigmoid())),
            accuracy=batch.sample_mean(logits > 0),
            kl=batch.sample_mean(batch["kl"]),
        )


def _mismatched_sample(prompt: Sample, answer: Sample) -> Sample:
    """Join one sample's prompt to another's answer, which is cut to the prompt's `room` in tokens.

    Of a sample with several branches, only the first is used. The prompt keeps its images, and so do any later turns of
    the answer's chat.
    """
    room = int(prompt.values["room"])
    prompt, answer = next(prompt.branches()), next(answer.branches())
    end, start = int(prompt.mask.argmax()), int(answer.mask.argmax())
    taken = slice(start, answer.outside_images(start + room))
    images = [span for span in prompt.images if span.start < end]
    images += [span.moved(end - start) for span in answer.images if start <= span.start < taken.stop]
    tokens = np.append(prompt.tokens[:end], answer.tokens[taken])
    return Sample(tokens, np.append(prompt.mask[:end], answer.mask[taken]), images=images)
