from pathlib import Path
from typing import Annotated

import typer


def export(
    source: Annotated[str, typer.Argument(metavar="RUN|CHECKPOINT", help="Of a run, its newest checkpoint is taken.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA's adapter for peft, unmerged.")] = False,
    model: Annotated[str | None, typer.Option(help="Where LoRA's base model is now, if it has moved.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model, in one process."""
    from megalign.training import export as exporting

    saved = exporting.export(source, folder.expanduser(), adapter, model)
    print(f"exported step {saved.index.progress.step} to {folder}")
