"""Hugging Face checkpoints to parallel Megatron models, and back."""
