from megalign.cli.arguments import Overrides, Source


def train(source: Source, overrides: Overrides = None) -> None:
    """Train a model, and export it to OUTPUT/model."""
    from megalign.training.config import load_run

    run = load_run(source, overrides or [])

    from megalign.training import loop

    loop.train(run)
