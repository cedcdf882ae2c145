"""Packs, targets, import hooks, aliases, child processes and reports. It knows no engine."""

from dlpatch.core.api import current_vendor, drives, vendor_name

__all__ = ["current_vendor", "drives", "vendor_name"]
