"""The parts of a metric's name that mark a standard error, or a metric of a single data source."""

import re

SOURCE = "source"
"""The part of a metric's name that precedes a data source, as in `eval/source/openai/gsm8k/reward`."""
STDERR = "_stderr"
"""The suffix that makes a metric's name into that of its standard error."""


def is_source_metric(name: str) -> bool:
    """Return whether a metric covers only the rows of one `data_source`."""
    return re.search(f"(^|/){SOURCE}/.+/", name, re.DOTALL) is not None
