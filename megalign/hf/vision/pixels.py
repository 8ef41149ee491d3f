"""Decode and preprocess images on background threads, ahead of the vision tower."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from torch import Tensor

from megalign.data.images.image import Image
from megalign.data.images.processor import ImageProcessor
from megalign.platform.thread_pool import DaemonThreadPool

THREADS = 4
MAX_PREFETCHED_BYTES = 2**30
"""The most pixel data that waits for a later step. Further images are decoded when that step needs them."""

type Pixels = dict[str, Tensor]


class PixelLoader:
    """The threads that turn images into the vision tower's inputs, with the results that wait for their step."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor, self.threads = processor, DaemonThreadPool(THREADS)
        weakref.finalize(self, self.threads.close)
        self.lock = threading.Lock()
        self.prefetched = deque[dict[Image, Future[Pixels]]](maxlen=2)
        """The images of the last two calls of `prefetch`: those of the current step, and those of the next."""

    def prefetch(self, images: Iterable[Image]) -> None:
        """Start to decode the images of a later step. Any thread may call this."""
        room, wanted = MAX_PREFETCHED_BYTES, []
        for image in dict.fromkeys(images):
            room -= self.processor.layout(image).pixel_bytes
            if room < 0:
                break
            wanted.append(image)
        with self.lock:
            self.prefetched.append({image: self._take(image) for image in wanted})

    def load(self, images: Sequence[Image]) -> Iterator[Pixels]:
        """Yield each image's pixels, while the threads decode the next few."""
        waiting = deque[Future[Pixels]]()
        for image in images:
            with self.lock:
                waiting.append(self._take(image))
            if len(waiting) > THREADS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _take(self, image: Image) -> Future[Pixels]:
        """Return the future of an image that was prefetched, or else start to decode it."""
        for futures in self.prefetched:
            if image in futures:
                return futures.pop(image)
        return self.threads.submit(self.processor.pixels, image)
