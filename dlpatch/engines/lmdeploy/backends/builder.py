"""The backend up to lmdeploy 0.17, where a layer asks for its op's builder."""

from __future__ import annotations

from enum import Enum
from types import SimpleNamespace
from typing import Any

from dlpatch.engines.lmdeploy.platform import Backend, implementation

__all__ = ["BuilderBackend"]


class BuilderBackend(Backend):
    @classmethod
    def get_layer_impl_builder(cls, layer_type: Enum) -> Any:
        build = implementation(layer_type.name)
        return super().get_layer_impl_builder(layer_type) if build is None else SimpleNamespace(build=build)
