"""Reads `kv_transfer_config`, and points it to dlpatch's connector."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.shared.transfer.shelf import HOLD_SECONDS
from dlpatch.engines.vllm import pack
from dlpatch.engines.vllm.multimodal.options import sees_whole_prompt
from dlpatch.engines.vllm.rope_lengths import length_rule
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Settings", "adopt_connector", "check_config", "settings_of", "uses_mooncake"]

_TCP = "DlpatchConnector"
_MOONCAKE = ("MooncakeConnectorV1", "MooncakeHybridConnector", "MooncakePullConnector")
_MODULE = f"{__package__}.connector"
_LEAVE_OUT = "Leave out `kv_transfer_config`."


@dataclass(frozen=True)
class Settings:
    """The keys of `kv_connector_extra_config` that have an effect."""

    hold_seconds: PositiveFloat = HOLD_SECONDS
    mooncake_protocol: str = "rdma"
    device_name: str = ""


def settings_of(config: VllmConfig) -> Settings:
    try:
        return TypeAdapter(Settings).validate_python(config.kv_transfer_config.kv_connector_extra_config)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigurationError(
            f"`{first['loc'][0]}` in `kv_connector_extra_config` is {first['input']!r}. {first['msg']}."
        ) from None


def uses_mooncake(config: VllmConfig) -> bool:
    return config.kv_transfer_config.kv_connector in _MOONCAKE


def adopt_connector(config: VllmConfig) -> None:
    """Call it before vLLM looks the connector up. Raises `UnsupportedError` for any other connector."""
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector_module_path == _MODULE:
        return
    if transfer.kv_connector not in (_TCP, *_MOONCAKE):
        names = ", ".join((_TCP, *_MOONCAKE))
        SUPPORT.require("other_connectors", f"This is {transfer.kv_connector}. Choose one of {names}.")
    if is_installed("vllm", "<0.36"):
        SUPPORT.refuse("KV connectors before vLLM 0.36", "Upgrade vLLM, or leave out `kv_transfer_config`.")
    pack.DISAGGREGATION.require()
    transfer.kv_connector_module_path = _MODULE
    known = [field.name for field in fields(Settings)] if uses_mooncake(config) else ["hold_seconds"]
    if idle := [f"`{key}`" for key in transfer.kv_connector_extra_config if key not in known]:
        logger.warning(
            "These keys of `kv_connector_extra_config` have no effect: %s. "
            "The nodes tell each other their ranks and layouts.",
            ", ".join(idle),
        )


def check_config(config: VllmConfig) -> None:
    settings_of(config)
    model = config.model_config
    if is_prefix_model(model.hf_text_config) or sees_whole_prompt(model):
        SUPPORT.refuse("disaggregation of a model that attends to its whole prompt", _LEAVE_OUT)
    if length_rule(model.hf_text_config):
        SUPPORT.refuse("disaggregation with a rotary embedding that depends on the length", _LEAVE_OUT)
    if model.is_encoder_decoder or model.runner_type == "pooling":
        SUPPORT.refuse("disaggregation of a model with an encoder, or of a pooling model", _LEAVE_OUT)
    if model.enable_sleep_mode:
        SUPPORT.refuse("sleep mode on a prefill or decode node", "Leave out `enable_sleep_mode`.")
    if config.kv_transfer_config.enable_kv_checksum:
        SUPPORT.refuse("checksums of a moved cache", "Leave out `enable_kv_checksum`.")
