"""The files in which a token store keeps embedded images, and notes the state of the image files that it has read."""

import json
import stat
from contextlib import suppress
from pathlib import Path

from megalign.data.images.image import FileRange, content_digest
from megalign.data.images.parts import Part, source_part

EMBEDDED_FILE = "images"
"""The file of a token store that holds the images which were embedded in rows or downloaded, one after another."""
STAMPS_FILE = "image_files"
"""The file of a token store that has a line of JSON for each image file that was looked for: its path and stamp."""


class ImageFiles:
    """The two files about images in a token store that is being written. Forked processes all append to them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[bytes, int] = {}

    def add(self, content: bytes) -> Part:
        """Store an encoded image, unless this process has done so already. The part's path is relative to the store."""
        digest = content_digest(content)
        if digest not in self._offsets:
            self._offsets[digest] = self._append(EMBEDDED_FILE, content)
        return source_part(FileRange(Path(EMBEDDED_FILE), self._offsets[digest], len(content)), digest)

    def record(self, path: Path) -> None:
        """Note the present state of an image file, on which the store's tokens depend."""
        self._append(STAMPS_FILE, f"{json.dumps([str(path), file_stamp(path)])}\n".encode())

    def _append(self, name: str, content: bytes) -> int:
        """Write `content` in one system call, which no other process's can interleave with. Return its offset."""
        with (self.folder / name).open("ab", buffering=0) as file:
            if file.write(content) != len(content):
                raise OSError(0, "the disk is full")
            return file.tell() - len(content)


def file_stamp(path: str | Path) -> list[int] | None:
    """Return a file's size and the time of its last change, or None if there is no such file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := Path(path).stat()).st_mode):
            return [status.st_size, status.st_mtime_ns]
    return None
