"""The versions of the packages that decide a run's results."""

from importlib import metadata

from megalign import __version__

REQUIRED = ("torch", "transformers", "megatron-core", "megatron-bridge", "nvidia-modelopt")
OPTIONAL = ("transformer-engine", "apex", "nvidia-pytriton")


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    found: dict[str, str | None] = {"megalign": __version__}
    for name in REQUIRED + OPTIONAL:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found
