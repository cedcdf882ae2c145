"""Slow, literal formulas in float64. Each op has a function of its name in one of these modules."""

import importlib
import pkgutil

FORMULAS = {
    name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, value in vars(importlib.import_module(module.name)).items()
}
