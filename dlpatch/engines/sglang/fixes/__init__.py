"""Patches for faults that SGLang has on any device. No module imports torch or SGLang at its top."""
