"""What a vendor says of itself as plain data: what its device has, and what to install for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

__all__ = ["Capabilities", "Requirements"]


@dataclass(frozen=True)
class Capabilities:
    """What a device has. Adapters ask this, never the vendor's name."""

    #: Triton compiles for the device, so the engines keep their own portable Triton kernels.
    triton: bool = False
    #: Work runs behind the host, and `Device.api` has `Stream`, `Event`, `stream` and `default_stream`.
    streams: bool = False
    #: A copy from or to a tensor with `pin_memory=True` need not wait for the device.
    pinned_memory: bool = False
    #: `Device.new_graph` works.
    graphs: bool = False

    def as_facts(self) -> dict[str, str]:
        """Returns them as `requires=` names them, such as {"has_triton": "no"}."""
        return {f"has_{name}": "yes" if has_it else "no" for name, has_it in asdict(self).items()}


@dataclass(frozen=True)
class Requirements:
    """What `dlpatch install` adds for a vendor, beside what the engine needs."""

    #: The build of torch for an environment that has none. "cpu" is only a preference; "cuda" is needed.
    torch_build: Literal["cpu", "cuda"] = "cpu"
    #: What goes wrong if the index has no CPU build, as the end of a warning.
    without_cpu_build: str | None = None
    packages: Sequence[str] = ()
    #: These are installed without dependencies, and kept if they fit. `{torch}` stands for torch's version.
    beside_torch: Sequence[str] = ()
    #: What no index has, so that users get it from the device's maker.
    from_its_maker: str | None = None
    #: The versions of torch that the vendor works with, such as ">=2.8". `install` refuses others.
    torch: str = ""
