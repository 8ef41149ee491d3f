"""Process-wide settings for allocating and collecting CPU memory."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def use_huge_pages() -> None:
    """Have PyTorch ask for huge pages for large CPU tensors. Call it before torch is imported, which reads it once.

    Activations are mapped afresh in every pass, and faulting them in 4 KiB at a time slows a step on CPU.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def reduce_gc_frequency() -> None:
    """Run the garbage collector less often.

    Imports create millions of long-lived objects, and searching them for cycles takes a fifth of a run's start-up.
    """
    gc.set_threshold(50_000)


@contextmanager
def gc_ignoring_existing_objects() -> Iterator[None]:
    """Keep the garbage collector from searching the objects that exist now, for the duration of the block.

    A full collection stops every thread, and the imported packages alone make it take over half a second.
    """
    gc.collect(generation=1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
