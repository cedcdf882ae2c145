"""ModelSlim's rotated (QuaRot) checkpoints, as their drafters see them.

Such a model's hidden states are `x @ Q`, for an orthogonal Q, and the weight of each norm is folded into the
layers after it. The model itself runs as any other. A drafter that was trained beside the float model expects
x, the float embedding and the float head.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.description import Description
from dlpatch.checkpoints.formats.modelslim import LAST_NORM
from dlpatch.env import logger
from dlpatch.errors import CheckpointError, UnsupportedError

__all__ = ["Rotation", "has_own_draft_head", "is_rotated", "rotated_last_norm"]

_MATRIX = "global_rotation"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
#: The layer with which a drafter reads the model's hidden states, and the norms that may come before it.
_READER = re.compile(r"(model\.|encoder\.)?fc\.weight")
_READERS_NORM = re.compile(r"(?:model\.)?(?:input_norm|fc_norm\.(\d+))\.weight")
_ROWS_AT_A_TIME = 8192
_LEAVE_OUT = "Choose another drafter, or a checkpoint that is not rotated."


def is_rotated(description: Description | None) -> bool:
    if description is None or description.format != "modelslim":
        return False
    settings = description.settings
    return bool(settings.get("is_rot_used") or (settings.get("optional") or {}).get("quarot"))


def rotated_last_norm(checkpoint: Checkpoint) -> Tensor | None:
    """Returns the matrix by which an MTP layer multiplies the hidden states, before its own norm."""
    return checkpoint.files.read(LAST_NORM) if LAST_NORM in checkpoint.read_apart else None


def has_own_draft_head(checkpoint: Checkpoint) -> bool:
    """Tells whether ModelSlim has made an MTP layer's head differ from the model's, by folding a norm in."""
    files = checkpoint.files
    if checkpoint.description.format != "modelslim" or _HEAD not in files.headers:
        return False
    heads = (name for name in files.headers if name.endswith(".shared_head.head.weight"))
    return any(not torch.equal(files.read(name), files.read(_HEAD)) for name in heads)


class Rotation:
    """Turns the weights of a drafter that reads a rotated model's inner layers, such as EAGLE-3 or DFlash.

    `read_file` returns a file of the model by its relative path, or None. Raises `CheckpointError`.
    """

    def __init__(self, model: Checkpoint, read_file: Callable[[str], bytes | None]) -> None:
        self._model, description = model, model.description
        scope = (description.settings.get("optional") or {}).get("quarot") or {}
        description.check_keys(("rotation_map",), scope)
        description.check_keys((_MATRIX,), scope.get("rotation_map") or {})
        self._file = str((scope.get("rotation_map") or {}).get(_MATRIX) or "")
        path = PurePosixPath(self._file)
        is_inside = bool(self._file) and not path.is_absolute() and ".." not in path.parts
        if (content := read_file(self._file) if is_inside else None) is None:
            raise self._damaged("is not in the checkpoint's folder")
        try:
            self._matrix = load(content)[_MATRIX].float()
        except (SafetensorError, KeyError) as error:
            raise self._damaged(f"cannot be read ({error!r})") from None
        matrix = self._matrix
        is_square = matrix.shape == matrix.shape[:1] * 2 and matrix.numel() > 0
        probe = torch.arange(matrix.shape[0] if is_square else 0, device="cpu").float().cos()
        if not is_square or not torch.allclose(probe @ matrix @ matrix.T, probe, 0, 0.05):
            raise self._damaged("is no orthogonal matrix")

    def turn(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the drafter's tensors, and the float model's embedding and head where it has none.

        Raises `UnsupportedError` for a drafter that has no float `fc` layer.
        """
        names, norms, reader = [], {}, None
        for name, tensor in weights:
            names.append(name)
            if _READER.fullmatch(name):
                reader = name, tensor
            elif norm := _READERS_NORM.fullmatch(name):
                # The size of a state does not change when it turns, but a weight by channel must move on.
                norms[int(norm[1] or -1)] = tensor
                yield name, torch.ones_like(tensor)
            else:
                yield name, tensor
        if reader is None or not reader[1].is_floating_point() or reader[1].element_size() < 2:
            raise UnsupportedError(
                f"The checkpoint is rotated, and this drafter has no float fc.weight to turn. {_LEAVE_OUT}"
            )
        if -1 in norms and len(norms) > 1:
            raise UnsupportedError(
                f"The checkpoint is rotated, and this drafter has both input_norm and fc_norm. {_LEAVE_OUT}"
            )
        gains = torch.cat([norms[index].cpu() for index in sorted(norms)]) if norms else 1
        name, weight = reader
        yield name, self._times(weight.cpu().float() * gains, self._matrix).to(weight.dtype)
        if not any(name.endswith(_EMBEDDING) for name in names):
            yield _EMBEDDING, self._times(self._of_model(_EMBEDDING), self._matrix.T)
        if not any("lm_head." in name for name in names):
            yield _HEAD, self._float_head()

    def _float_head(self) -> Tensor:
        head = self._times(self._of_model(_HEAD), self._matrix.T)
        if (rotated := rotated_last_norm(self._model)) is None:
            logger.warning(
                "This drafter uses the model's head, from which the weight of the last norm cannot be taken "
                "out again: the rotated checkpoint has no %s. Fewer drafts may be accepted.",
                LAST_NORM,
            )
            return head
        gains = ((self._matrix @ rotated.float()) * self._matrix).sum(1)
        # The head knows nothing of a channel that the norm silenced.
        return head.mul_(torch.where(gains.abs() > 1e-2 * gains.abs().mean(), 1 / gains, 0))

    def _of_model(self, ending: str) -> Tensor:
        model = self._model
        names = [name for name in (*model.layers, *model.files.headers) if name.endswith(ending)]
        # An MTP layer has its own copies, under longer names.
        if not (name := min(names, key=lambda name: ("layers." in name, len(name)), default=None)):
            raise UnsupportedError(f"The rotated checkpoint has no {ending} for this drafter. {_LEAVE_OUT}")
        if (layer := model.layers.get(name)) is None:
            return model.files.read(name)
        tensors = {role: model.files.read(f"{layer.stored.module}.{role}") for role in layer.stored.taken}
        with torch.device("cpu"):
            return layer.unpack(tensors).dequantised()

    def _times(self, weight: Tensor, matrix: Tensor) -> Tensor:
        """Multiplies each run of inputs that is as long as the matrix, in float32."""
        if weight.shape[1] % len(matrix):
            raise self._damaged(f"has {len(matrix)} rows, which do not divide {weight.shape[1]} inputs")
        result = torch.empty_like(weight)
        for rows, target in zip(weight.split(_ROWS_AT_A_TIME), result.split(_ROWS_AT_A_TIME), strict=True):
            target.copy_((rows.float().unflatten(1, (-1, len(matrix))) @ matrix).flatten(1))
        return result

    def _damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"The drafter needs the rotation of the checkpoint in {self._model.files.folder}, but the "
            f"{_MATRIX} that {self._model.description.file} names ({self._file or 'none'}) {fault}. "
            "Make sure that the download is complete."
        )
