"""What the rules of `shrinking` cannot know, by model type. The modules here add to three tables."""

import importlib
import pkgutil


def _merged(table):
    result = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for model_type, fields in getattr(importlib.import_module(module.name), table, {}).items():
            result[model_type] = result.get(model_type, {}) | fields
    return result


PUBLISHED, TINY, RENAMED = map(_merged, ("PUBLISHED", "TINY", "RENAMED"))
