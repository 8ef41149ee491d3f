"""The versions of the packages that decide a run's results, and the one that pip cannot install with the rest."""

from importlib import metadata
from importlib.util import find_spec

from megalign import __version__
from megalign.errors import UserError

REQUIRED = ("torch", "transformers", "megatron-core", "megatron-bridge", "nvidia-modelopt")
OPTIONAL = ("transformer-engine", "apex", "nvidia-pytriton")
INSTALL_BRIDGE = "pip install --no-deps megatron-bridge==0.8.0"


class NoBridgeError(UserError, ImportError):
    """An ImportError too: any other would kill the process that ranks fork from, and be lost."""


def require_bridge() -> None:
    """Imports nothing, so a command can ask before its slow work."""
    if not (find_spec("megatron") and find_spec("megatron.bridge")):
        raise NoBridgeError(f"Megatron-Bridge is not installed. Install it with: {INSTALL_BRIDGE}")


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    found: dict[str, str | None] = {"megalign": __version__}
    for name in REQUIRED + OPTIONAL:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found
