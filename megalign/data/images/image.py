"""An image as a sample refers to it: a hash of its content and the place of its file, but no pixels."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path
from typing import Self

import PIL.Image
import PIL.ImageOps

from megalign.errors import UserError, as_user_error, first_line

MAX_PIXELS = 8192 * 8192
"""The default limit on an image's width times its height."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""The formats that are read. Pillow knows more, but hands some of them to other programs, such as Ghostscript."""
SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
    "image/bmp": rb"BM....\0\0",
    "image/tiff": rb"II[*+]\0|MM\0[*+]",
    "image/avif": rb"....ftypavi[fs]",
}
"""The first bytes of a file in each of those formats."""


@dataclass(frozen=True)
class FileRange:
    """The bytes of one encoded image within a file. Without a `size`, they run to the file's end."""

    path: Path
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        with as_user_error(f"read the image {self.path}"), self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


@dataclass(frozen=True)
class Image:
    """An image at one resolution. Two are equal if their files have the same bytes, wherever those are stored."""

    digest: bytes
    """A 16-byte hash of the encoded image."""
    size: tuple[int, int]
    """The width and the height in pixels, after EXIF rotation."""
    max_tokens: int | None
    """The most tokens that the image may take. None leaves the resolution to the model's processor."""
    source: bytes | FileRange = field(compare=False, repr=False)
    """The encoded image, or the place to read it from."""

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str] | bytes | PIL.Image.Image,
        max_tokens: int | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> Self:
        """Check a file, the bytes of one, or a Pillow image. Raise a `UserError` if it is too large or damaged."""
        if isinstance(source, PIL.Image.Image):
            source = _as_png(_upright_rgb(source))
        place = source if isinstance(source, bytes) else FileRange(Path(source).absolute())
        content = place if isinstance(place, bytes) else place.read()
        with _opened(content, place) as picture:
            if picture.width * picture.height > max_pixels:
                raise UserError(
                    f"{_name(place)} has {picture.width} x {picture.height} pixels, which is more than the limit of "
                    f"{max_pixels:,} (data.max_image_pixels)"
                )
            # Only decoding shows that a file has been cut short.
            picture.load()
            return cls(content_digest(content), PIL.ImageOps.exif_transpose(picture).size, max_tokens, place)

    @property
    def key(self) -> bytes:
        """The hash and the resolution as 20 bytes. Two images have the same key exactly when they are equal."""
        return self.digest + (self.max_tokens or 0).to_bytes(4)

    def read(self) -> bytes:
        """Return the encoded image. Raise a `UserError` if its file is gone or has changed."""
        if isinstance(self.source, bytes):
            return self.source
        content = self.source.read()
        if content_digest(content) != self.digest:
            raise UserError(f"{_name(self.source)} has changed since it was first read")
        return content

    def decode(self) -> PIL.Image.Image:
        """Return the picture upright and in RGB, with white behind any transparent parts."""
        with _opened(self.read(), self.source) as picture:
            return _upright_rgb(picture)

    def png(self) -> bytes:
        """Return the result of `decode` as a PNG file, from which any other program reads the same pixels."""
        return _as_png(self.decode())


@dataclass(frozen=True)
class ImageSpan:
    """The tokens that stand for one image, from its first image token to its last.

    The image's embeddings replace those of the image tokens. Any other token in the span, such as the marker of a tile
    in SmolVLM, keeps its own embedding.
    """

    image: Image
    start: int
    stop: int

    def moved(self, distance: int) -> Self:
        return replace(self, start=self.start + distance, stop=self.stop + distance)


def content_digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()


def media_type(content: bytes) -> str | None:
    """Return the type of an encoded image, such as `image/png`, or None if the bytes do not begin as one."""
    return next((name for name, signature in SIGNATURES.items() if re.match(signature, content, re.DOTALL)), None)


def _name(source: bytes | FileRange) -> str:
    return "the image" if isinstance(source, bytes) else f"the image {source.path}"


@contextmanager
def _opened(content: bytes, source: bytes | FileRange) -> Iterator[PIL.Image.Image]:
    """Read an image's header. Pillow reports a damaged file through many exception types, also while decoding."""
    try:
        yield PIL.Image.open(io.BytesIO(content), formats=FORMATS)
    except UserError:
        raise
    except PIL.UnidentifiedImageError:
        raise UserError(f"{_name(source)} is damaged, or is in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:
        raise UserError(f"cannot decode {_name(source)}: {first_line(error)}") from error


def _upright_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        # A conversion to 8 bits would clip 16-bit grey instead of scaling it.
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture


def _as_png(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
