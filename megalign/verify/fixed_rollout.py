"""Made-up answers and rewards, on which `verify` compares an online method's step."""

from collections.abc import Sequence

import numpy as np

from megalign.data.prompts import group_prompts
from megalign.data.sample import Group
from megalign.recipes.recipe import RecipeModel
from megalign.rollout.settings import RolloutSettings

MAX_ANSWERS, MAX_TOKENS = 4, 16


def fixed_rollout(rows: Sequence[Group], settings: RolloutSettings, model: RecipeModel) -> list[Group]:
    """Return answers that are slices of their prompts' text, with random rewards.

    The sampler's log-probs get some noise, so that the importance correction has an effect.
    """
    random, groups = np.random.default_rng(0), list[Group]()
    for prompt in group_prompts(rows):
        count, longest = min(settings.samples, MAX_ANSWERS), min(settings.max_new_tokens, MAX_TOKENS)
        # `transformers` takes every image token for part of an image.
        text = np.delete(prompt.tokens, [index for span in prompt.images for index in range(span.start, span.stop)])
        starts, lengths = random.integers(len(text), size=count), random.integers(longest, size=count) + 1
        slices = [np.resize(np.roll(text, -start), length) for start, length in zip(starts, lengths, strict=True)]
        answers = [
            prompt.with_answer(ids.tolist(), cut_off=len(ids) == MAX_TOKENS, characters=len(ids)) for ids in slices
        ]
        outputs = model.forward([answers], temperature=settings.temperature)
        groups.append(
            [
                each.with_values(
                    reward=random.normal(), sampler_logprobs=out.logprobs.numpy() + random.normal(0, 0.4, each.scored)
                )
                for each, out in zip(answers, outputs, strict=True)
            ]
        )
    return groups
