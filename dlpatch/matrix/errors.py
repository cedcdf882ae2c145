"""What can go wrong when reading releases and locks, or installing an engine."""

from dlpatch.core.errors import DlpatchError


class SourceError(DlpatchError):
    """A release cannot be found or read."""


class NetworkError(SourceError):
    """A package index does not answer."""


class LockError(DlpatchError):
    """A lock file cannot be read, or a release cannot be locked."""


class InstallError(DlpatchError):
    """An engine cannot be installed."""
