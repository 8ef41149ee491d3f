import os
import platform

import typer

from megalign.errors import first_line


def doctor() -> None:
    """Show versions, devices, the kernels in use and what is missing. Exits 1 if training cannot run."""
    from megalign.platform.packages import REQUIRED, NoBridgeError, require_bridge, versions

    _show("python", platform.python_version())
    for name, version in versions().items():
        _show(name, version or ("MISSING" if name in REQUIRED else "not installed (optional)"))
    try:
        require_bridge()
        _show_platform()
    except NoBridgeError as error:
        _show("problem", str(error))
        raise typer.Exit(1) from error
    except Exception as error:
        _show(
            "problem",
            f"{type(error).__name__}: {first_line(error)}; a checkout's constraints.txt has versions that work",
        )
        raise typer.Exit(1) from error
    _show("status", "ready")


def _show_platform() -> None:
    from megalign.platform import device, kernels

    for description in device.gpu_descriptions() or [f"CPU, {os.cpu_count()} cores (no GPU found)"]:
        _show("device", description)
    _show("collectives", device.BACKEND)
    _show("precision=auto", device.resolve_precision("auto"))
    flash = device.has_flash_attention(device.dtype_of("auto"), head_width=128)
    _show("attention", "PyTorch's variable-length flash attention" if flash else "tiled matrix products")
    _show("layers", kernels.choose_kernels("auto").describe())
    for package in kernels.MODULES:
        _show(f"kernels.{package}", kernels.absence(package) or "available")

    from megalign.engine.optimizer import adam_kernel

    _show("optimizer", adam_kernel())


def _show(name: str, value: str) -> None:
    print(f"{name:28}{value}", flush=True)
