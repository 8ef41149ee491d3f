"""The images that pass between a row, a user's environment and the model, in the environment's process."""

from dataclasses import replace
from hashlib import blake2b
from typing import Any

import PIL.Image

from megalign.data.fields import IMAGE_SOURCE_KEYS, Message
from megalign.data.images.parts import Part, for_user_code, image_part, map_chat_images, part_image
from megalign.data.location import Row


class EpisodeImages:
    """The images of one episode."""

    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` holds the keys of `data` that concern images."""
        self.settings = settings
        self._row_parts: dict[bytes, Part] = {}
        """The row's images by their pixels. One that comes back unchanged need not be encoded and sent again."""

    def opened(self, row: Row) -> Any:
        """Return a row with Pillow images, as the environment gets it."""

        def decode(part: Part) -> PIL.Image.Image:
            picture = part_image(part).decode()
            if "size" in part:
                self._row_parts[_pixel_hash(picture)] = part
            return picture

        return for_user_code(row, decode)

    def loaded(self, messages: list[Message]) -> list[Message]:
        """Return an environment's messages with their images checked. Raise `ValueError` for a bad one."""
        return map_chat_images(messages, self._load)

    def _load(self, part: Part) -> Part:
        if part.keys().isdisjoint(IMAGE_SOURCE_KEYS):
            # This is a place for one of the row's images.
            return {"type": "image"}
        # These take longer to import than all the rest of a worker, and only episodes with images need them.
        from megalign.data.images.loading import ImageLoader, image_source
        from megalign.data.settings import Data

        source = image_source(part)
        if isinstance(source, PIL.Image.Image) and (known := self._row_parts.get(_pixel_hash(source))):
            return known
        # A file is copied, because an environment may save its next screenshot under the same name.
        image = part_image(ImageLoader(Data.model_construct(**self.settings)).load(source))
        return image_part(replace(image, source=image.read()))


def _pixel_hash(picture: PIL.Image.Image) -> bytes:
    return blake2b(f"{picture.mode} {picture.size}".encode() + picture.tobytes()).digest()
