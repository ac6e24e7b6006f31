"""One training loop, the sources of examples that feed it, and the recipes that choose among them."""

from keyfold.training.classifier import Classifier
from keyfold.training.recipe import RECIPES, Adversarial, Clean, Diverse, Examples, Recipe, recipe_for

__all__ = ["RECIPES", "Adversarial", "Classifier", "Clean", "Diverse", "Examples", "Recipe", "recipe_for"]
