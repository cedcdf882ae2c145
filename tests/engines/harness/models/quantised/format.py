"""What a checkpoint format must say to be written."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass
class Draft:
    """A checkpoint that is being written."""

    config: dict
    weights: dict
    dtype: str
    #: The schemes, by the regular expression for their layers.
    plan: dict
    #: The scheme of each linear layer, or None if it is not quantised.
    schemes: dict
    #: The biases that smoothing has added, by their names.
    added_biases: set

    @property
    def unquantised(self):
        return [name for name, scheme in self.schemes.items() if scheme is None]

    @property
    def usual(self):
        """The scheme of the layers that the plan does not single out."""
        return self.plan[".*"]


class Format(ABC):
    #: The format's key in the support tables.
    key: str

    def scale_dtype(self, scheme, dtype):
        return dtype

    @abstractmethod
    def tensors(self, layer, dtype) -> dict:
        """Returns a layer's tensors, by the last part of their names."""

    @abstractmethod
    def finish(self, draft) -> tuple:
        """Returns the arguments of `custom_checkpoint` that follow the name."""
