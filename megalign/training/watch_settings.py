"""How a run is watched: for speed, and for a stall."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megalign.settings import Duration, Settings, comma_separated, one_or_many


class Watch(Settings):
    stall: Duration | None = 25 * 60.0
    """When a rank gets no further for this long, say where each one is and exit. Written as `train.time_limit` is;
    `null` turns it off. See docs/monitoring.md#stalls."""
    profile: Annotated[tuple[PositiveInt, ...], comma_separated, one_or_many(int)] = ()
    """The steps to record with `torch.profiler`, as a list or with commas. See docs/monitoring.md#profiling."""
    profile_ranks: Annotated[tuple[NonNegativeInt, ...], comma_separated, one_or_many(int)] = (0,)
    """The ranks that record them."""
    peak_tflops: PositiveFloat | None = None
    """What `mfu` is a share of, for one rank. By default the GPU's published figure, or else a measured one."""
