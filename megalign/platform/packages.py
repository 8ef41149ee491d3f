"""The versions of the packages that affect a run's results, and the check for Megatron-Bridge.

pip cannot install Megatron-Bridge along with the other packages, so a user installs it separately.
"""

from importlib import metadata
from importlib.util import find_spec

from packaging.version import Version

from megalign import __version__
from megalign.errors import UserError

REQUIRED = ("torch", "transformers", "megatron-core", "megatron-bridge", "nvidia-modelopt")
OPTIONAL = ("transformer-engine", "apex", "nvidia-cudnn-frontend", "nvidia-pytriton")
MIN_CUDNN_FRONTEND = "1.35"
INSTALL_BRIDGE = "pip install --no-deps megatron-bridge==0.8.0"


class NoBridgeError(UserError, ImportError):
    """Megatron-Bridge is not installed.

    This is also an `ImportError`, because any other exception would kill the fork server that starts the ranks, and its
    message would be lost.
    """


def require_bridge() -> None:
    """Raise if Megatron-Bridge is not installed. This imports nothing, so a command can call it before slow work."""
    if not (find_spec("megatron") and find_spec("megatron.bridge")):
        raise NoBridgeError(f"Megatron-Bridge is not installed. Install it with: {INSTALL_BRIDGE}")


def has_cudnn_attention() -> bool:
    """Return whether `nvidia-cudnn-frontend` is installed in a version that has `sdpa_torch`."""
    version = versions()["nvidia-cudnn-frontend"]
    return version is not None and Version(version) >= Version(MIN_CUDNN_FRONTEND)


def versions() -> dict[str, str | None]:
    """Return each package's version, or None for one that is not installed."""
    installed: dict[str, str | None] = {"megalign": __version__}
    for name in REQUIRED + OPTIONAL:
        try:
            installed[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            installed[name] = None
    return installed
