"""Patches that put SGLang on the vendor's device. No module imports torch or SGLang at its top."""
