"""Where a run's metrics go, beside `metrics.jsonl`."""

from megalign.settings import Settings


class Log(Settings):
    pass
