"""Each module has one tool quantise a tiny model as our recipes say.

Its `CASES` are recipes with their dtypes, by name, and `quantise(recipe, source, output)` runs the tool.
"""

from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.text import random_prompt

CALIBRATION = [random_prompt(128, f"calibration {index}") for index in range(16)]


def cases(*names):
    """Takes names as `checkpoint` does."""
    parts = {name: name.partition(":") for name in names}
    return {name: (QUANTISED[family], dtype or "float16") for name, (family, _, dtype) in parts.items()}


def linear_layers(recipe):
    """Returns the scheme of each linear layer, or None if it is not quantised."""
    return recipe.schemes_by_layer(recipe.model()[1])
