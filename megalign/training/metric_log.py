"""Send each line of metrics to `metrics.jsonl`, the console and the trackers."""

from collections.abc import Mapping

from megalign.monitoring.trackers import Trackers
from megalign.platform import ranks
from megalign.training.context import TrainingContext


class MetricLog:
    """A run's log of metrics. Only rank 0 writes, but every rank counts the lines, since checkpoints store that."""

    def __init__(self, context: TrainingContext) -> None:
        self.context, run, folder = context, context.job.run, context.folder
        self.trackers = Trackers(run, folder.path, context.first_step, context) if ranks.rank() == 0 else None

    def write(self, line: Mapping[str, float]) -> None:
        self.context.progress.lines += 1
        if self.trackers:
            self.context.folder.log(line)
            self.context.display.show(line)
            self.trackers.log(line)

    def close(self) -> None:
        if self.trackers:
            self.trackers.close()
