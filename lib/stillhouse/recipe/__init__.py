"""The typed settings of a run."""

from stillhouse.recipe.loading import load_recipe, parse_recipe
from stillhouse.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe", "parse_recipe"]
