"""Patches for faults that lmdeploy has on any device."""
