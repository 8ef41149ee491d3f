"""What the images of a prompt change on the host: its tokens' features, positions and attention."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from megalign.data.images.image import Image, ImageSpan
from megalign.data.images.processor import ImageProcessor
from megalign.errors import UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.vision.positions import image_token_runs, three_axis_positions

type Integers = NDArray[np.int64]


class PromptImages:
    """The images of one prompt. Positions are indices into the prompt, and continue through its answer."""

    def __init__(self, prompt: Sequence[int], spans: Sequence[ImageSpan], checkpoint: HfCheckpoint) -> None:
        family, processor, tokens = checkpoint.require_vision().family, checkpoint.image_processor, np.array(prompt)
        self.spans = spans
        self._image_tokens = [
            span.start + np.flatnonzero(tokens[span.start : span.stop] == processor.image_token) for span in spans
        ]
        self._runs = image_token_runs(tokens, spans, processor.image_token) if family.bidirectional else []
        # The additional position is that of the answer's first token.
        self._rope = three_axis_positions(len(tokens) + 1, spans, processor) if family.default_rope_sections else None

    @property
    def has_three_axes(self) -> bool:
        return self._rope is not None

    def rope_positions(self, start: int, stop: int) -> Integers:
        """Return the RoPE positions of the tokens from `start` to `stop`, as [tokens, 3]."""
        assert self._rope is not None
        positions = np.arange(start, stop)
        known = np.minimum(positions, len(self._rope) - 1)
        return self._rope[known] + (positions - known)[:, None]

    def last_visible(self, position: int) -> int:
        """Return the last position that a token attends to. That is its own, except within a bidirectional image."""
        return next((run[-1] for run in self._runs if position in run), position)

    def feature_rows(self, start: int, stop: int) -> Iterator[tuple[Image, slice, Integers]]:
        """Yield each image with tokens from `start` to `stop`, their rows of its features, and their positions."""
        for span, positions in zip(self.spans, self._image_tokens, strict=True):
            if span.start < stop and start < span.stop:
                first, last = positions.searchsorted([start, stop])
                if first < last:
                    yield span.image, slice(first, last), positions[first:last]


def check_spans(prompt: Sequence[int], spans: Sequence[ImageSpan], processor: ImageProcessor, name: str) -> None:
    """Raise `UserError` unless each span holds the image tokens that its image takes. `name` names the prompt."""
    previous_stop = 0
    for number, span in enumerate(spans):
        if not previous_stop <= span.start < span.stop <= len(prompt):
            raise UserError(f"the images of {name} must lie in order within its {len(prompt)} tokens")
        if mismatch := processor.span_mismatch(prompt, span):
            raise UserError(f"image {number} of {name} takes {mismatch}")
        previous_stop = span.stop
