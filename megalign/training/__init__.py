"""The one loop, the run folder, and verification against plain transformers."""
