"""One module a method: its settings, what it attaches to its groups, and its loss.

Importing a recipe must not import torch, which takes seconds: a mistyped key is reported at once.
"""

from megalign.recipes.dpo import Dpo
from megalign.recipes.recipe import Recipe
from megalign.recipes.sft import Sft

RECIPES: dict[str, type[Recipe]] = {"sft": Sft, "dpo": Dpo}
