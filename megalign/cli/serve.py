from typing import Annotated

import typer

from megalign.cli.arguments import Overrides
from megalign.platform.packages import require_bridge


def serve(kind: Annotated[str, typer.Argument(metavar="reward|critic|policy")], overrides: Overrides = None) -> None:
    """Serve a model to training runs through Triton, until SIGTERM."""
    from megalign.serving.settings import load_worker

    settings = load_worker(kind, overrides or [])
    require_bridge()

    from megalign.serving import start

    start.serve(settings)
