"""What the process that CPU ranks fork from does once, for all of them."""

import gc

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import megalign.platform.adapt  # noqa: F401

# The first call compiles a thousand patterns.
get_checkpoint_conversion_mapping("llama")
# A rank's first full collection would touch, and so copy, every object of the imports.
gc.freeze()
