"""How one quantised layer is stored, and the checks with which a format finds that out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from dlpatch.checkpoints.files import Header
from dlpatch.checkpoints.weight import Weight
from dlpatch.errors import CheckpointError, UnsupportedError
from dlpatch.kernels.contracts import QuantisedLinear

__all__ = ["Layer", "Stored", "Unpack"]

#: Takes a layer's tensors by their roles.
Unpack = Callable[[Mapping[str, Tensor]], Weight]


@dataclass(eq=False)
class Stored:
    """The tensors of one module, by their roles, such as "weight_scale". A format takes those it knows."""

    module: str
    headers: dict[str, Header]
    #: The file whose settings say what the tensors should be.
    description: str
    taken: list[str] = field(default_factory=list)
    spare: list[str] = field(default_factory=list)

    def __contains__(self, role: str) -> bool:
        return role in self.headers

    def take(self, role: str, dtypes: Collection[str], *shapes: tuple[int | None, ...]) -> tuple[int, ...]:
        """Returns the tensor's shape, after checking it. None in a shape stands for any size."""
        if role not in self.headers:
            self.reject(f"it has no tensor {role}")
        header = self.headers[role]
        if header.dtype not in dtypes:
            self.reject(f"its {role} holds {header.dtype} values, not {' or '.join(dtypes)}", role)
        if not any(_fits(header.shape, shape) for shape in shapes):
            expected = " or ".join(dict.fromkeys(str(list(shape)).replace("None", "any") for shape in shapes))
            self.reject(f"its {role} has the shape {list(header.shape)}, not {expected}", role)
        self.taken.append(role)
        return header.shape

    def ignore(self, *roles: str) -> None:
        """Names tensors that repeat the others, or that serve only an arithmetic which is not used."""
        self.spare += [role for role in roles if role in self.headers]

    def place(self, role: str = "") -> str:
        """Names the layer and its file, for a message."""
        header = self.headers.get(role) or next(iter(self.headers.values()), None)
        return f"layer {self.module} in {header.file}" if header else f"layer {self.module}"

    def reject(self, fault: str, role: str = "") -> NoReturn:
        raise CheckpointError(
            f"The {self.place(role)} disagrees with {self.description}: {fault}. "
            "Make sure that the download is complete and that these files belong together."
        )

    def refuse(self, what: str, role: str = "") -> NoReturn:
        raise UnsupportedError(
            f"The {self.place(role)} has {what}, which dlpatch does not support. Choose another checkpoint."
        )


@dataclass(frozen=True, eq=False)
class Layer:
    """A quantised matrix, or a stack of them with one for each expert."""

    stored: Stored
    op: type[QuantisedLinear[Any]]
    #: [out, in], or [experts, out, in]. `unpack` gives the rows of all experts, one after another.
    shape: tuple[int, ...]
    unpack: Unpack
    #: The role of the float tensor that it stands for.
    role: str = "weight"
    #: That tensor has the inputs before the outputs.
    is_transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.stored.module}.{self.role}"


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    is_alike = (wanted in (None, size) for size, wanted in zip(shape, pattern, strict=False))
    return len(shape) == len(pattern) and all(is_alike)
