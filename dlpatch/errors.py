"""Every error that dlpatch raises."""

from __future__ import annotations

from collections.abc import Iterable

__all__ = [
    "ConfigurationError",
    "ConflictError",
    "DeclarationError",
    "DlpatchError",
    "DriftError",
    "InstallError",
    "KernelError",
    "LockError",
    "NetworkError",
    "PatchError",
    "SimulatorError",
    "SourceError",
    "UnsupportedError",
    "VendorError",
    "VersionError",
    "patch_error",
    "suggestion",
]


class DlpatchError(Exception):
    """The base of every dlpatch error. Not an `ImportError`, which engines catch and ignore."""


class ConfigurationError(DlpatchError):
    """A variable or an argument names something unknown, or a pack cannot be loaded."""


class VendorError(DlpatchError):
    """The vendor is unknown, ambiguous, or cannot work on this machine."""


class KernelError(DlpatchError, ValueError):
    """A native kernel of the cpu vendor refused its arguments."""


class SimulatorError(DlpatchError):
    """The Ascend simulator refused a call: a device would fail, or the simulator has no model of it."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"the Ascend simulator refuses: {self.what}"


class VersionError(DlpatchError):
    """A version is needed and cannot be told."""


class DriftError(DlpatchError):
    """The installed engine is not the code that the patches were made for."""


class UnsupportedError(DlpatchError):
    """A model or feature that cannot work here, refused by name."""


class DeclarationError(DlpatchError):
    """A pack or a patch is declared wrongly."""


class PatchError(DlpatchError):
    """A patch that should apply cannot."""

    patch_ids: tuple[str, ...] = ()


class ConflictError(PatchError):
    """Two patches each want to be the value of one target."""


class SourceError(DlpatchError):
    """A release cannot be found or read."""


class NetworkError(SourceError):
    """A package index does not answer."""


class LockError(DlpatchError):
    """A lock file cannot be read, or a release cannot be locked."""


class InstallError(DlpatchError):
    """An engine cannot be installed."""


def patch_error(
    patch_ids: Iterable[str],
    target: object,
    *,
    found: str,
    expected: str,
    remedy: str,
    kind: type[PatchError] = PatchError,
) -> PatchError:
    """Words every failure of a patch in the same way."""
    ids = tuple(patch_ids)
    error = kind(
        f"cannot apply {' and '.join(ids)} to {target}: found {found}; expected {expected}. "
        f"{remedy}, or switch the patch off with DLPATCH_DISABLE={ids[-1]}."
    )
    error.patch_ids = ids
    return error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A remark that names the closest choice, or nothing when none is close."""
    from difflib import get_close_matches

    spellings = {choice.lower(): choice for choice in choices}
    closest = get_close_matches(word.lower(), spellings, n=1)
    return f" (did you mean {spellings[closest[0]]}?)" if closest else ""
