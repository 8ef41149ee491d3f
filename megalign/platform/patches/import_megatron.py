"""Importing this module imports Megatron-Core and Bridge, adapted to this machine. Import it before either."""

import importlib
import logging
import warnings

from megalign.platform.device import CUDA
from megalign.platform.packages import require_bridge
from megalign.platform.patches import cpu, deferred, gemms, lora, optional

require_bridge()

BRIDGE_MODULES = ["models.gpt_provider", "models.gpt_oss.gpt_oss_bridge", "peft.canonical_lora"]
"""The modules of Megatron-Bridge to import now. They import all the others that we use."""

# Both packages warn of every optional kernel that is absent; `megalign doctor` says that once.
with warnings.catch_warnings(action="ignore"):
    logging.disable(logging.WARNING)
    level, handlers = logging.root.level, list(logging.root.handlers)
    try:
        importlib.import_module("megatron.core")
        with optional.placeholders():
            deferred.import_only(BRIDGE_MODULES)
    finally:
        logging.disable(logging.NOTSET)
        # The import also configures the root logger, which would print every other library's INFO lines.
        logging.root.setLevel(level)
        logging.root.handlers[:] = handlers

logging.getLogger("megatron").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=r"megatron\.")
# torch 2.14 renames two collectives, and 2.11 has only their old names.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)

lora.lengthen_absent_adapters()
lora.interleave_across_ranks()
gemms.add_embedding_gradient_in_place()
gemms.route_without_transformer_engine()
if not CUDA:
    cpu.patch_megatron()
