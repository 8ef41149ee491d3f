"""Align Hugging Face language models on Megatron-Core. The names here are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megalign.bridge.settings import Kernels, Lora, Parallel, Vision
    from megalign.data.images.image import Image, ImageSpan
    from megalign.data.sample import Group, Sample
    from megalign.engine.batch import Batch, Totals
    from megalign.engine.engine import Engine
    from megalign.engine.loss import Loss, Outputs
    from megalign.engine.settings import Moe, Optim
    from megalign.errors import NonFiniteError, UserError
    from megalign.generation.builtin.hf import HfGenerator
    from megalign.generation.generator import Completion, Generator
    from megalign.generation.settings import Sampling
    from megalign.recipes.policy_gradient import PolicyGradient
    from megalign.recipes.recipe import Recipe
    from megalign.rollout.episodes.environment import Environment, StepResult
    from megalign.rollout.episodes.open_env import OpenEnv

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Completion",
    "Engine",
    "Environment",
    "Generator",
    "Group",
    "HfGenerator",
    "Image",
    "ImageSpan",
    "Kernels",
    "Lora",
    "Loss",
    "Moe",
    "NonFiniteError",
    "OpenEnv",
    "Optim",
    "Outputs",
    "Parallel",
    "PolicyGradient",
    "Recipe",
    "Sample",
    "Sampling",
    "StepResult",
    "Totals",
    "UserError",
    "Vision",
]

# Cheapest first, and imported on demand: the command line must not wait for Megatron to print its help.
_HOMES = [
    "errors",
    "rollout.episodes.environment",
    "rollout.episodes.open_env",
    "bridge.settings",
    "engine.settings",
    "data.images.image",
    "data.sample",
    "engine.loss",
    "generation.generator",
    "recipes.recipe",
    "recipes.policy_gradient",
    "engine.batch",
    "generation.builtin.hf",
    "engine.engine",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"megalign.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'megalign' has no attribute {name!r}")
