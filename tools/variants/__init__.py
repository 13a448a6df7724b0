"""The parts of tools/recipe.py."""
