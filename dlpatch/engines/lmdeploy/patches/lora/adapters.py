"""Patches that load LoRA adapters for the kernels, and refuse a request for one that is not loaded."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.failures import Failure
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.engine_instance import EngineInstance

_ADD_ADAPTERS = "lmdeploy.pytorch.models.patch:add_adapters"
_WHEN_CHECKED = "lmdeploy checks an adapter against the model, and reads it without peft."

_LORA = pack.feature("LoRA", entries=[_ADD_ADAPTERS], code=["dlpatch.engines.lmdeploy.layers.lora.loading"])


@pack.replace(
    _ADD_ADAPTERS,
    feature=_LORA,
    reason="lmdeploy leaves the layers unset that an adapter lacks, ignores PEFT's other scales, and shards "
    "factors otherwise than their layers.",
    remove_when=_WHEN_CHECKED,
)
def load_adapters(model: Any, adapters: dict[str, str], dtype: Any = None, device: Any = None) -> None:
    if adapters:
        from dlpatch.engines.lmdeploy.layers.lora.loading import add_adapters

        add_adapters(model, adapters, dtype, active.context())


@pack.replace(
    "lmdeploy.pytorch.check_env.adapter:AdapterChecker.check",
    independent="`load_adapters` checks each adapter.",
    reason="It ends the process unless peft is installed, which only reads a JSON file here.",
    remove_when=_WHEN_CHECKED,
)
def adapters_without_peft(self: Any) -> None:
    return None


@pack.wrap(
    "lmdeploy.pytorch.engine.engine_instance:EngineInstance.async_stream_infer",
    reason="An unknown adapter ends the engine's loop, or is ignored if the engine has no adapters.",
    remove_when="lmdeploy checks the name of a request's adapter.",
)
async def check_adapter_name(
    original: Callable[..., Any], self: EngineInstance, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    from lmdeploy.messages import EngineOutput

    name, loaded = kwargs.get("adapter_name"), sorted(self.engine.engine_config.adapters or ())
    if name is not None and name not in loaded:
        compat.announce_request(kwargs)
        yield EngineOutput(Failure(f"The adapter {name!r} is not loaded. The engine has {loaded}."), [])
        return
    async with aclosing(original(self, *args, **kwargs)) as outputs:
        async for output in outputs:
            yield output
