"""Ask a model's `transformers` processor which tokens stand for an image, and which pixels its vision tower takes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from megalign.data.images.image import Image, ImageSpan
from megalign.errors import UserError, explain_read_errors, first_line

if TYPE_CHECKING:
    from torch import Tensor

CACHED_SIZES = 4096
TOWER_INPUTS = ("pixel_", "image_grid")
"""How the names begin of those of a processor's outputs that the vision tower takes."""
SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json", "chat_template.jinja")


@dataclass(frozen=True)
class ImageLayout:
    """What the processor makes of any image of one size."""

    text: str
    """The text that replaces the image's placeholder in a rendered chat."""
    tokens: int
    """The number of image tokens in that text, each of which gets one embedding from the tower."""
    grid: tuple[int, int] | None
    """The rows and columns of those tokens, if the model gives them positions with three axes."""
    pixel_bytes: int
    """The size of the tower's input."""


def processor_template(folder: Path) -> Any:
    """Return the chat template among a processor's files, or None. Some tokenizers have none of their own."""
    from transformers import ProcessorMixin

    with explain_read_errors(f"the image processor in {folder}"):
        return ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")


class ImageProcessor:
    """The processor of a vision-language model. It is loaded at first use, so text-only data never needs it."""

    def __init__(self, folder: Path, image_token: int) -> None:
        self.folder = folder
        self.image_token = image_token
        """The id of the token whose embedding the tower replaces."""
        self._cached_layout = lru_cache(CACHED_SIZES)(self._measure)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageProcessor, (self.folder, self.image_token)

    @cached_property
    def hf(self) -> Any:
        """The `transformers` processor."""
        from transformers import AutoProcessor

        if not find_spec("torchvision"):
            raise UserError("images need torchvision: pip install 'megalign[vision]'")
        with explain_read_errors(f"the image processor in {self.folder}"):
            processor = AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        if not hasattr(processor, "image_processor"):
            raise UserError(f"{self.folder} has no image processor: it lacks a preprocessor_config.json")
        return processor

    @cached_property
    def _for_shapes(self) -> Any:
        """A copy of the processor that accepts tensors on the meta device, which have a shape but no data."""
        from transformers import AutoImageProcessor

        processor = copy.copy(self.hf)
        processor.image_processor = AutoImageProcessor.from_pretrained(
            self.folder, trust_remote_code=False, backend="torchvision", resample=PIL.Image.Resampling.NEAREST
        )
        return processor

    def identity(self) -> object:
        """Return a JSON value that changes whenever the processor's settings do, without loading the processor."""
        paths = [path for name in SETTINGS_FILES if (path := self.folder / name).is_file()]
        return self.image_token, {path.name: path.read_bytes().decode(errors="replace") for path in paths}

    @property
    def placeholder(self) -> str:
        """The marker that the chat template writes once for each image, such as `<image>` or `<|image_pad|>`."""
        return str(self.hf.image_token)

    def layout(self, image: Image) -> ImageLayout:
        return self._cached_layout(image.size, image.max_tokens)

    def pixels(self, image: Image) -> dict[str, "Tensor"]:
        """Decode an image, and return the arguments of the model's `get_image_features` for it."""
        inputs = self.hf.image_processor([[image.decode()]], return_tensors="pt", **self.options(image.max_tokens))
        return {name: inputs[name] for name in inputs if name.startswith(TOWER_INPUTS)}

    def locate(self, tokens: ArrayLike, images: Sequence[Image]) -> tuple[ImageSpan, ...]:
        """Return the span of each image in `tokens`, `[length]`, which are the ids that the processor would give."""
        indices = np.flatnonzero(np.asarray(tokens) == self.image_token)
        counts = [self.layout(image).tokens for image in images]
        if sum(counts) != len(indices):
            raise UserError(
                f"the text has {len(indices)} image tokens, but its {len(images)} images take {sum(counts)}"
            )
        return tuple(
            ImageSpan(image, int(indices[stop - count]), int(indices[stop - 1]) + 1)
            for image, count, stop in zip(images, counts, np.cumsum(counts, dtype=int), strict=True)
        )

    def span_mismatch(self, tokens: Sequence[int] | NDArray[np.integer], span: ImageSpan) -> str | None:
        """Return None if a span of `tokens`, `[length]`, has the image tokens that its image takes.

        Otherwise return the end of an error message, such as "64 image tokens, but its span of 9 tokens has 9".
        """
        layout, length = self.layout(span.image), span.stop - span.start
        found = np.count_nonzero(np.asarray(tokens[span.start : span.stop]) == self.image_token)
        if found == layout.tokens and (not layout.grid or found == length):
            return None
        return f"{layout.tokens} image tokens, but its span of {length} tokens has {found}"

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        """Return the settings of the image processor under which an image takes at most `max_tokens` tokens."""
        if max_tokens is None:
            return {}
        processor = self.hf.image_processor
        if hasattr(processor, "merge_size"):
            # Qwen scales an image to an area between these two numbers of pixels, whatever their names suggest.
            area = min(processor.size["longest_edge"], max_tokens * (processor.patch_size * processor.merge_size) ** 2)
            return {"size": {"shortest_edge": min(processor.size["shortest_edge"], area), "longest_edge": area}}
        if hasattr(processor, "max_image_size"):
            # SmolVLM cuts an image into up to n x n tiles. If there are several, it adds a tile of the whole image.
            side = max(1, math.isqrt(max(0, max_tokens // self.hf.image_seq_len - 1)))
            edge = side * processor.max_image_size["longest_edge"]
            return {"size": {"longest_edge": min(processor.size["longest_edge"], edge)}}
        return {}

    def _measure(self, size: tuple[int, int], max_tokens: int | None) -> ImageLayout:
        """Run the processor on a tensor that has an image's shape but no data.

        The processor can count an image's tokens without running, but that does not give the replacement text.
        """
        import torch

        try:
            outputs = self._for_shapes(
                text=[self.placeholder],
                images=[[torch.empty(3, size[1], size[0], dtype=torch.uint8, device="meta")]],
                return_text_replacement_offsets=True,
                images_kwargs=self.options(max_tokens) | {"input_data_format": "channels_first"},
            )
        except ValueError as error:
            raise UserError(f"the processor refuses an image of {size[0]} x {size[1]}: {first_line(error)}") from error
        tokens = list(outputs["input_ids"][0]).count(self.image_token)
        if max_tokens is not None and tokens > max_tokens:
            raise UserError(
                f"this model needs at least {tokens} tokens for an image of {size[0]} x {size[1]}, which is more than "
                f"the limit of {max_tokens} (data.max_image_tokens)"
            )
        grid = None
        if "image_grid_thw" in outputs:
            _, rows, columns = (
                int(each) // self.hf.image_processor.merge_size for each in outputs["image_grid_thw"][0]
            )
            grid = rows, columns
        text = outputs["text_replacement_offsets"][0][0]["replacement"]
        return ImageLayout(text, tokens, grid, outputs["pixel_values"][0].nbytes * len(outputs["pixel_values"]))
