"""The small copies of a rollout's images that a run saves for its report."""

import io
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from megalign.data.images.image import Image, media_type
from megalign.errors import UserError
from megalign.platform.disk import write_atomically

FOLDER = "thumbnails"
MAX_SIDE = 256
"""The most pixels in a thumbnail's width or height."""
MAX_BYTES = 2**16
THREADS = 8


def save_thumbnails(output: Path, images: Iterable[Image]) -> None:
    """Write `OUTPUT/thumbnails/HASH.jpg` for each of the images that has none yet."""

    def save(path: Path, image: Image) -> None:
        # An image whose file is gone is only missing from the report.
        with suppress(UserError):
            picture = image.decode()
            picture.thumbnail((MAX_SIDE, MAX_SIDE))
            picture.save(file := io.BytesIO(), "JPEG", quality=75)
            write_atomically(path, file.getvalue())

    by_path = {output / FOLDER / f"{image.digest.hex()}.jpg": image for image in images}
    if missing := {path: image for path, image in by_path.items() if not path.exists()}:
        (output / FOLDER).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(save, missing, missing.values()))


def read_thumbnail(output: Path, digest: str) -> bytes | None:
    """Return the thumbnail of the image with this hash, or None if the folder has no such file."""
    if re.fullmatch("[0-9a-f]{32}", digest) and (path := output / FOLDER / f"{digest}.jpg").is_file():
        with suppress(OSError), path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
            return content if len(content) <= MAX_BYTES and media_type(content) == "image/jpeg" else None
    return None
