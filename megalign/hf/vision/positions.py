"""Where images put a sequence's tokens for RoPE, and which of those tokens attend to each other in both directions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megalign.data.images.image import ImageSpan
from megalign.data.images.processor import ImageProcessor


def three_axis_positions(length: int, spans: Sequence[ImageSpan], processor: ImageProcessor) -> NDArray[np.int64]:
    """Return the multimodal RoPE positions of one sequence, [length, 3], on the axes time, height and width.

    A text token has the same position on all three. An image's tokens start at one position, and add their row and
    their column to it. The text after an image continues from the largest position in the image.
    """
    steps, offsets = np.ones(length, np.int64), np.zeros((length, 3), np.int64)
    for span in spans:
        grid = processor.layout(span.image).grid
        assert grid
        steps[span.start : span.stop - 1], steps[span.stop - 1] = 0, max(grid)
        offsets[span.start : span.stop, 1:] = np.indices(grid).reshape(2, -1).T
    return (steps.cumsum() - steps)[:, None] + offsets


def image_token_runs(tokens: NDArray[np.integer], spans: Sequence[ImageSpan], image_token: int) -> list[range]:
    """Return each run of consecutive image tokens within the spans. In Gemma 3, a run's tokens all see each other."""
    runs = []
    for span in spans:
        is_image = np.asarray(tokens[span.start : span.stop]) == image_token
        edges = span.start + np.flatnonzero(np.diff(is_image, prepend=False, append=False))
        runs += [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
    return runs
