"""Finds transformers' class for a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dlpatch.errors import UnsupportedError

__all__ = ["check_architecture", "model_class"]

_AUTO_CLASS = "AutoModelForCausalLM"


def check_architecture(config: dict[str, Any], trust_remote_code: bool) -> None:
    """Raises `UnsupportedError` if transformers cannot run this model. It imports no model's code."""
    import transformers

    has_code = _AUTO_CLASS in config.get("auto_map", {})
    if _built_in_name(config) or (has_code and trust_remote_code):
        return
    architecture = next(iter(config.get("architectures") or ()), config.get("model_type"))
    remedy = (
        "To compare with the checkpoint's own code, add `-- --trust-remote-code`."
        if has_code
        else "`dlpatch verify` without --model still checks the kernels."
    )
    raise UnsupportedError(
        f"transformers {transformers.__version__} has no {architecture}, so there is nothing to compare "
        f"this model with. {remedy}"
    )


def model_class(config: dict[str, Any], folder: Path, trust_remote_code: bool) -> Any:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    check_architecture(config, trust_remote_code)
    if name := _built_in_name(config):
        return getattr(transformers, name)
    return get_class_from_dynamic_module(config["auto_map"][_AUTO_CLASS], folder)


def _built_in_name(config: dict[str, Any]) -> str | None:
    from transformers.models.auto import modeling_auto

    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    known = {name for table in tables for name in table.values()}
    # Some checkpoints spell their architecture in an older way.
    by_type = [table.get(config.get("model_type")) for table in tables]
    return next((name for name in [*(config.get("architectures") or ()), *by_type] if name in known), None)
