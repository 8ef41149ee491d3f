"""The `megalign` program. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from megalign import __version__
from megalign.cli.doctor import doctor
from megalign.cli.eval import eval
from megalign.cli.export import export
from megalign.cli.inspect import inspect
from megalign.cli.plan import plan
from megalign.cli.recipes import recipes
from megalign.cli.report import report
from megalign.cli.score import score
from megalign.cli.serve import serve
from megalign.cli.submit import submit
from megalign.cli.train import train
from megalign.cli.verify import verify
from megalign.errors import MegalignError
from megalign.platform import signals, slurm
from megalign.platform.memory import reduce_gc_frequency, use_huge_pages

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, eval, verify, inspect, plan, submit, score, serve, export, report, recipes, doctor):
    app.command()(command)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"megalign {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Align Hugging Face language models on Megatron-Core."""


def main() -> None:
    use_huge_pages()
    reduce_gc_frequency()
    slurm.export_rank_variables()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A batch job's locale may be ASCII, and a path need not be.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="megalign")
    except MegalignError as error:
        _fail(f"error: {error}", error.status)
    except Exception:
        _fail(traceback.format_exc().rstrip(), 1)


def _fail(message: str, status: int) -> NoReturn:
    sys.stdout.flush()
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        # srun sends SIGTERM once one rank has exited. Dying of it would hide `status`, and the job would be requeued.
        # `train` is listening already, but the other commands are not.
        signals.listen()
        from megalign.platform.launch import fail_together

        fail_together(message, status)
    print(message, file=sys.stderr)
    sys.exit(status)
