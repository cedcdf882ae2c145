"""Reads the `kv_transfer_config` of dlpatch's own connector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveFloat, TypeAdapter, ValidationError

from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.shared.transfer.messages import Address
from dlpatch.engines.shared.transfer.server import listening_address
from dlpatch.engines.shared.transfer.shelf import HOLD_SECONDS
from dlpatch.engines.vllm.multimodal.options import sees_whole_prompt
from dlpatch.engines.vllm.rope_lengths import length_rule
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import TRANSPORT_ADDRESS, logger
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

__all__ = [
    "BOOTSTRAPPED",
    "LAYERWISE",
    "MODULE",
    "NAMES",
    "Settings",
    "check_config",
    "check_settings",
    "own_address",
    "settings_of",
    "uses_mooncake",
]

BOOTSTRAPPED, LAYERWISE = "MooncakeConnector", "MooncakeLayerwiseConnector"
_MOONCAKE = (
    BOOTSTRAPPED,
    "MooncakeConnectorV1",
    "MooncakeHybridConnector",
    "MooncakePullConnector",
    LAYERWISE,
)
#: The names under which `MODULE` has the connector.
NAMES = ("DlpatchConnector", *_MOONCAKE)
MODULE = f"{__package__}.connector"
_LEAVE_OUT = "Leave out `kv_transfer_config`."


@dataclass(frozen=True)
class Settings:
    """The keys of `kv_connector_extra_config` that have an effect."""

    hold_seconds: PositiveFloat = HOLD_SECONDS
    mooncake_protocol: str = "rdma"
    device_name: str = ""
    bootstrap_server_address: Annotated[str, Field(pattern=r"^([^:]+|\[.+\]):\d{1,5}$")] | None = None


def settings_of(config: VllmConfig) -> Settings:
    return _settings(config.kv_transfer_config)


def _settings(transfer: KVTransferConfig) -> Settings:
    try:
        return TypeAdapter(Settings).validate_python(transfer.kv_connector_extra_config)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigurationError(
            f"`{first['loc'][0]}` in `kv_connector_extra_config` is {first['input']!r}. {first['msg']}."
        ) from None


def uses_mooncake(config: VllmConfig) -> bool:
    return config.kv_transfer_config.kv_connector in _MOONCAKE


def own_address() -> Address:
    """Returns the address at which the other nodes reach this one. Its port is 0 unless the user gave one."""
    from vllm import envs

    address = listening_address(envs.VLLM_HOST_IP)
    if address.host in ("0.0.0.0", "::"):
        raise ConfigurationError(
            f"The other nodes are told where this one's cache is, so {address.host} will not do. "
            f"Name one address of this host in {TRANSPORT_ADDRESS.name}."
        )
    return address


def check_settings(transfer: KVTransferConfig) -> None:
    """Refuses or reports the settings that dlpatch's connector does not use."""
    _settings(transfer)
    extra, known = transfer.kv_connector_extra_config, {"hold_seconds"}
    if isinstance(tls := extra.get("tls_config"), dict) and tls.get("ssl_enable"):
        SUPPORT.refuse("TLS between a decode node and its proxy", "Leave out `tls_config`.")
    if transfer.kv_connector in _MOONCAKE:
        known |= {"mooncake_protocol", "device_name"}
    if transfer.kv_connector == BOOTSTRAPPED:
        known.add("bootstrap_server_address")
    if idle := [f"`{key}`" for key in extra if key not in known]:
        logger.warning(
            "These keys of `kv_connector_extra_config` have no effect: %s. "
            "The nodes tell each other their ranks and layouts.",
            ", ".join(idle),
        )
    if transfer.kv_connector == LAYERWISE:
        logger.info("The cache moves once its prefill has ended, and not layer by layer.")


def check_config(config: VllmConfig) -> None:
    """Refuses what no connector can run with."""
    model = config.model_config
    if is_prefix_model(model.hf_text_config) or sees_whole_prompt(model):
        SUPPORT.refuse("a KV connector for a model that attends to its whole prompt", _LEAVE_OUT)
    if length_rule(model.hf_text_config):
        SUPPORT.refuse("a KV connector with a rotary embedding that depends on the length", _LEAVE_OUT)
    if model.is_encoder_decoder or model.runner_type == "pooling":
        SUPPORT.refuse("a KV connector for a model with an encoder, or a pooling model", _LEAVE_OUT)
    if model.enable_sleep_mode:
        SUPPORT.refuse("sleep mode with a KV connector", "Leave out `enable_sleep_mode`.")
    if config.kv_transfer_config.enable_kv_checksum:
        SUPPORT.refuse("checksums of a moved cache", "Leave out `enable_kv_checksum`.")
