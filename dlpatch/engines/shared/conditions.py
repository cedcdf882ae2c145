"""Values of `requires=` that ask for a vendor's capabilities."""

from types import MappingProxyType

__all__ = ["WITHOUT_TRITON", "WITH_STREAMS"]

#: For a stand-in. Where there is Triton, the engine keeps its own kernel.
WITHOUT_TRITON = MappingProxyType({"has_triton": "no"})
#: For a patch that saves a wait. Without streams, waiting costs nothing.
WITH_STREAMS = MappingProxyType({"has_streams": "yes"})
