"""Find and check the image that a value refers to: a path, a URL, bytes, or an object that holds one of those."""

import base64
import binascii
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image

from megalign.data.fields import IMAGE_SOURCE_KEYS, Message, plain_keys
from megalign.data.images.image import FileRange, Image, content_digest
from megalign.data.images.parts import Part, image_part, is_image_part, map_chat_images, part_source
from megalign.data.images.store_files import ImageFiles, file_stamp
from megalign.data.settings import Data
from megalign.errors import UserError, error_reason, first_line

MAX_FILE_BYTES = 2**28
MAX_DOWNLOAD_BYTES = 2**26
DOWNLOAD_SECONDS = 30.0
CACHED_IMAGES = 1024
CACHED_SIZES = 2**16
DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s]{40,}\Z")
"""A PNG, JPEG, WebP or GIF file in base64, without the start of a data URL."""
WEB_URL = re.compile(r"https?://", re.IGNORECASE)
IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|svg)\Z", re.IGNORECASE)


def image_source(value: Any) -> Any:
    """Return the path, URL or bytes within any objects around them, such as `{"image_url": {"url": ...}}`."""
    while isinstance(value, dict) and not is_image_part(value):
        fields = plain_keys(value)
        key = next((key for key in IMAGE_SOURCE_KEYS if not isinstance(each := fields.get(key, ""), str) or each), None)
        if key is None:
            return value
        value = fields[key]
        if key in ("bytes", "base64") and isinstance(value, str) and not DATA_URL.match(value):
            return f"data:;base64,{value}"
    return value.strip() if isinstance(value, str) else value


def looks_like_image(value: Any) -> bool:
    """Return whether a value is clearly an image. A column `image` may also hold a name such as `python:3.12`."""
    source = image_source(value)
    if isinstance(source, str):
        return any(each.match(source) for each in (DATA_URL, BARE_BASE64, WEB_URL)) or bool(IMAGE_SUFFIX.search(source))
    return is_image_part(source)


def embedded_bytes(source: Any) -> bytes | None:
    """Return the bytes that the result of `image_source` holds, or None if it only says where they are."""
    if not isinstance(source, str):
        return source if isinstance(source, bytes) else None
    if start := DATA_URL.match(source):
        if (kind := start[1].partition("/")[0].lower()) in ("video", "audio"):
            raise ValueError(f"{kind} is not supported, only text and images")
        source = source[start.end() :]
    elif not BARE_BASE64.match(source):
        return None
    try:
        return base64.b64decode(f"{source}==", altchars="-_")
    except (binascii.Error, ValueError):
        raise ValueError("the image is damaged: its data is neither an image file nor one in base64") from None


def short_name(source: Any) -> str:
    """Return the start of a value, to name it in an error."""
    text = source if isinstance(source, str) and source.isprintable() else ascii(source)
    return text if len(text) <= 300 else f"{text[:60]}..."


class ImageLoader:
    """Checks images, and turns them into content parts. Every method raises `ValueError` for a bad image."""

    def __init__(self, settings: Data, files: ImageFiles | None = None, embedded_only: bool = False) -> None:
        """Without `files`, a part holds the bytes of an embedded or downloaded image itself.

        `embedded_only` is for requests from the network, which must not make us read a file or fetch a URL.
        """
        self.settings, self.files, self.embedded_only = settings, files, embedded_only
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._load_range = lru_cache(CACHED_IMAGES)(self._open_range)
        # Without `files`, a part holds a downloaded image's bytes, and a path's file may change, so neither is cached.
        self._load_url = lru_cache(CACHED_IMAGES if files else 0)(lambda url: self._load_bytes(self._download(url)))
        self._load_file = lru_cache(CACHED_IMAGES)(self._open_file) if files else self._open_file

    def load_chat(self, chat: list[Message], folder: Path = Path()) -> list[Message]:
        """Return messages that `as_messages` has read, with each of their images loaded."""
        return map_chat_images(chat, lambda part: self.load(part, folder))

    def load(self, value: Any, folder: Path = Path()) -> Part:
        """Return the part for an image in any of the accepted forms. A relative path starts from `folder`."""
        source = image_source(value)
        if is_image_part(source) and "url" in source:
            source = source["url"]
        if isinstance(source, dict) and source.keys().isdisjoint(IMAGE_SOURCE_KEYS):
            raise ValueError(f"there is no path, URL or data in the image {short_name(source)}")
        if isinstance(source, PIL.Image.Image):
            return image_part(self._open(source))
        if (content := embedded_bytes(source)) is not None:
            return self._load_bytes(content)
        if self.embedded_only:
            raise ValueError("an image must be sent as a data URL, such as data:image/png;base64,...")
        if is_image_part(source):
            try:
                return self._load_range(part_source(source))
            except (KeyError, TypeError):
                pass
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"an image must be a path, a URL, bytes or a Pillow image, not {short_name(source)}")
        if WEB_URL.match(str(source)):
            return self._load_url(str(source))
        return self._load_file(self.path_of(source, folder))

    def is_file(self, value: Any, folder: Path) -> bool:
        """Return whether a value names a file. If not, the token store notes that, in case the file appears later."""
        if not isinstance(source := image_source(value), str):
            return False
        exists = file_stamp(path := self.path_of(source, folder)) is not None
        if self.files and not exists:
            self.files.record(path)
        return exists

    @staticmethod
    def path_of(source: str | os.PathLike[str], folder: Path) -> Path:
        name = os.fspath(source)
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        # `Path.expanduser` raises for a name such as ~old.png.
        return (folder / os.path.expanduser(name)).absolute()  # noqa: PTH111

    def _load_bytes(self, content: bytes) -> Part:
        if self.files:
            return self._load_range(part_source(self.files.add(content)))
        # An agent sends all its earlier images again with every request, so each is checked only the first time.
        digest = content_digest(content)
        if (size := self._sizes.get(digest)) is None:
            if len(self._sizes) >= CACHED_SIZES:
                self._sizes.clear()
            size = self._sizes[digest] = self._open(content).size
        return image_part(Image(digest, size, self.settings.max_image_tokens, content))

    def _open_range(self, place: bytes | FileRange) -> Part:
        assert isinstance(place, FileRange)
        if place.size < 0:
            return self._open_file(place.path)
        with _as_value_error():
            content = replace(place, path=self.files.folder / place.path if self.files else place.path).read()
        return image_part(replace(self._open(content), source=place))

    def _open_file(self, path: Path) -> Part:
        if self.files:
            self.files.record(path)
        if (stamp := file_stamp(path)) is None:
            raise ValueError(f"cannot read the image {short_name(str(path))}: there is no such file")
        if stamp[0] > MAX_FILE_BYTES:
            raise ValueError(f"the image {path} has {stamp[0]:,} bytes, and may have at most {MAX_FILE_BYTES:,}")
        return image_part(self._open(path))

    def _open(self, source: Path | bytes | PIL.Image.Image) -> Image:
        with _as_value_error():
            return Image.open(source, self.settings.max_image_tokens, self.settings.max_image_pixels)

    def _download(self, url: str) -> bytes:
        import httpx2

        name = short_name(url)
        if not self.settings.image_urls:
            raise ValueError(f"the image {name} is a URL, which is downloaded only with data.image_urls=true")
        content, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
        try:
            options: Any = {"timeout": DOWNLOAD_SECONDS, "follow_redirects": True, "verify": self._certificates}
            with httpx2.stream("GET", url, **options) as response:
                if not response.is_success:
                    raise ValueError(f"cannot download the image {name}: the status is {response.status_code}")
                for block in response.iter_bytes():
                    content += block
                    if len(content) > MAX_DOWNLOAD_BYTES:
                        raise ValueError(f"the image {name} has more than {MAX_DOWNLOAD_BYTES:,} bytes")
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("timed out")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ValueError(f"cannot download the image {name}: {error_reason(error)}") from error
        return bytes(content)

    @cached_property
    def _certificates(self) -> Any:
        """The TLS context, which takes longer to make than many a download."""
        import httpx2

        return httpx2.create_ssl_context()


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Turn a `UserError` into the `ValueError` to which a caller adds the row's location."""
    try:
        yield
    except UserError as error:
        raise ValueError(first_line(error)) from error
