"""Every error that dlpatch raises. All of them derive from `DlpatchError`.

`patch_error` and `suggestion` word messages for dlpatch's own modules, and are not public.
"""

from __future__ import annotations

from collections.abc import Iterable

__all__ = [
    "CheckpointError",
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
]


class DlpatchError(Exception):
    """The base of every dlpatch error. A command prints its message and exits with 2.

    It is not an `ImportError`, because engines catch and ignore those.
    """


class ConfigurationError(DlpatchError):
    """Raised when a variable or an argument has a bad value, or names something that is not there.

    Examples are an unknown patch id in DLPATCH_DISABLE, an engine that is not installed, and a module in
    DLPATCH_PACKS that cannot be imported.
    """


class VendorError(DlpatchError):
    """Raised when the vendor is unknown or ambiguous, or when its device cannot work on this machine.

    A vendor raises it from `detect` and `check`, with a message that says what to install or set.
    """


class KernelError(DlpatchError, ValueError):
    """Raised when a native kernel of the cpu vendor refuses its arguments."""


class SimulatorError(DlpatchError):
    """Raised by a vendor's simulator for a call that would fail on a device, or that it cannot model."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"the simulator refuses: {self.what}"


class VersionError(DlpatchError):
    """Raised when a range or a lock needs a package's version, and the package states none.

    DLPATCH_VERSIONS supplies the version.
    """


class DriftError(DlpatchError):
    """Raised by `apply` or the engine's import when the engine is not the code that a pack was locked with.

    DLPATCH_FORCE=1 turns that into a warning. It is also raised in a Ray worker whose engine or patches
    differ from the driver's.
    """


class UnsupportedError(DlpatchError):
    """Raised when an engine is asked for a model, option or feature that cannot work on this vendor."""


class CheckpointError(UnsupportedError):
    """Raised when a checkpoint's files are damaged, or disagree with each other."""


class DeclarationError(DlpatchError):
    """Raised when a pack or a patch is declared wrongly, such as with a malformed target or range."""


class PatchError(DlpatchError):
    """Raised by `apply` or by the import of a target's module when a selected patch cannot be applied.

    The target may be missing, the signatures may not fit, or the patch's own code may have raised.
    """

    #: The ids of the patches that failed.
    patch_ids: tuple[str, ...] = ()


class ConflictError(PatchError):
    """Raised when two selected patches replace the same target or the same model architecture."""


class SourceError(DlpatchError):
    """Raised by `check`, `lock` and `install` when a release cannot be found or read."""


class NetworkError(SourceError):
    """Raised when a package index does not answer."""


class LockError(DlpatchError):
    """Raised when a lock file or a pack's source cannot be read, or when a release cannot be locked."""


class InstallError(DlpatchError):
    """Raised by `install` when an engine cannot be installed for this vendor and this Python."""


def patch_error(
    patch_ids: Iterable[str],
    target: object,
    problem: str,
    remedy: str,
    kind: type[PatchError] = PatchError,
) -> PatchError:
    """Returns the error for patches that cannot be applied. `problem` and `remedy` are whole sentences."""
    ids = tuple(patch_ids)
    error = kind(
        f"Cannot apply {' and '.join(ids)} to {target}. {problem} {remedy} "
        f"To run without the patch, set DLPATCH_DISABLE={ids[-1]}."
    )
    error.patch_ids = ids
    return error


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a remark in parentheses that names the closest choice, or nothing when none is close."""
    from difflib import get_close_matches

    spellings = {choice.lower(): choice for choice in choices}
    closest = get_close_matches(word.lower(), spellings, n=1, cutoff=cutoff)
    return f" (did you mean {spellings[closest[0]]}?)" if closest else ""
