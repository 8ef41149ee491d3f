"""Embed the thumbnails of a rollout's images in the page."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from megalign.data.images.parts import data_url
from megalign.data.images.thumbnails import read_thumbnail

IMAGES_SHOWN = 8
MAX_PAGE_BYTES = 2**23
"""The budget for all the thumbnails of one page."""
REMARK = Markup('<span class="faint">{}</span>')


class Thumbnails:
    """The thumbnails of a report's runs. An image is named by a hash of its content, so any run's copy will do."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders, self.bytes_left = folders, MAX_PAGE_BYTES

    def html(self, digests: Sequence[str]) -> Markup:
        """Return a row of the images that have these hashes."""
        shown = [self._thumbnail(digest) for digest in digests[:IMAGES_SHOWN]]
        if len(digests) > IMAGES_SHOWN:
            shown.append(REMARK.format(f"and {len(digests) - IMAGES_SHOWN:,} more"))
        return Markup('<div class="thumbnails">{}</div>').format(Markup().join(shown)) if shown else Markup()

    def _thumbnail(self, digest: str) -> Markup:
        """Embed a thumbnail. Only a remark stands for one that is missing, or for which the page has no room."""
        content = next(filter(None, (read_thumbnail(folder, digest) for folder in self.folders)), None)
        if content is None or len(content) > self.bytes_left:
            return REMARK.format("(image)")
        self.bytes_left -= len(content)
        return Markup('<img src="{}" alt="image">').format(data_url(content))
