"""The arguments with which a whole `transformers` vision-language model reads sequences that have images."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megalign.data.images.image import Image
from megalign.data.images.processor import ImageProcessor


def image_inputs(
    processor: ImageProcessor, images: Sequence[Image], sequences: Sequence[ArrayLike]
) -> list[dict[str, Tensor]]:
    """Return what the model needs beside the token ids, as a batch of one, for each of the `sequences`.

    They all have the same `images`, which have one resolution, and so they share the tensors of pixels.
    """
    if not images:
        return [{} for _ in sequences]
    outputs = processor.hf(
        text=[processor.placeholder * len(images)],
        images=[[image.decode() for image in images]],
        images_kwargs=processor.options(images[0].max_tokens),
        return_tensors="pt",
    )
    shared = {name: tensor for name, tensor in outputs.items() if name not in ("input_ids", "attention_mask")}
    token_types = [name for name in shared if name.endswith("token_type_ids")]
    return [
        shared | dict.fromkeys(token_types, (torch.tensor(tokens) == processor.image_token).long()[None])
        for tokens in sequences
    ]
