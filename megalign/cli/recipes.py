from pathlib import Path

from megalign.errors import UserError

BUILT_IN = Path(__file__).parents[1] / "starters"
"""In a checkout, a link to recipes/."""
FOLDER = Path("recipes")
"""The recipes name their data from the working directory, so the copy can have no other name."""


def recipes() -> None:
    """Copy the built-in recipes and their sample data into ./recipes. A file that is there already is kept."""
    for source in sorted(path for path in BUILT_IN.rglob("*") if path.suffix in (".yaml", ".jsonl")):
        target = FOLDER / source.relative_to(BUILT_IN)
        try:
            if target.exists():
                print(f"kept   {target}")
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes())
        except OSError as error:
            raise UserError(f"cannot write {target}: {error.strerror}") from error
        print(f"wrote  {target}")
