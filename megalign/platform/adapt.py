"""Importing this module imports Megatron-Core and Bridge, adapted to this machine. Import it before either."""

import importlib
import logging
import warnings

from megalign.platform import cpu, lora, optional
from megalign.platform.device import CUDA
from megalign.platform.packages import require_bridge

require_bridge()

# Both packages warn of every optional kernel that is absent; `megalign doctor` says that once.
with warnings.catch_warnings(action="ignore"):
    logging.disable(logging.WARNING)
    level, handlers = logging.root.level, list(logging.root.handlers)
    try:
        importlib.import_module("megatron.core")
        with optional.placeholders():
            importlib.import_module("megatron.bridge")
    finally:
        logging.disable(logging.NOTSET)
        # The import also configures the root logger, which would print every other library's INFO lines.
        logging.root.setLevel(level)
        logging.root.handlers[:] = handlers

logging.getLogger("megatron").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=r"megatron\.")

lora.lengthen_absent_adapters()
if not CUDA:
    cpu.patch_megatron()
