"""Time the same update with and without prefix sharing."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalign import Engine, Loss, Sample

REPEATS = 3

type Groups = Sequence[Sequence[Sample]]


def time_updates(model: str | Path, shared: Groups, unshared: Groups, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds of `REPEATS` updates on `shared` with sharing, and of as many on `unshared` without it.

    The two take turns, after a warm-up. Their losses and gradient norms must agree. `options` go to both engines.
    """
    groups = {True: shared, False: unshared}
    engines = {
        share: Engine.from_pretrained(model, precision="fp32", share_prefixes=share, **options) for share in groups
    }
    seconds, results = {share: [] for share in groups}, {}
    for repeat in range(1 + REPEATS):
        for share, engine in engines.items():
            started = time.perf_counter()
            metrics = engine.forward_backward(groups[share], lambda out, batch: Loss(-batch.token_mean(out.logprobs)))
            results[share] = metrics["loss"], engine.step(lr=0.0)
            seconds[share].append(time.perf_counter() - started)
            print(
                f"share_prefixes={share}: {seconds[share][-1]:.2f} s{'' if repeat else ' (warm-up)'}, "
                f"{metrics['computed_tokens']:.0f} tokens"
            )
        np.testing.assert_allclose(results[True], results[False], rtol=1e-4)
    return np.array(seconds[True][1:]), np.array(seconds[False][1:])
