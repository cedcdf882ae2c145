"""Devices, with their kernels, limits and workarounds."""
