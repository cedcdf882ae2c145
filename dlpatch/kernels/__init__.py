"""The op contracts, their plain-torch reference, dispatch and conformance cases. Provisional.

Nothing is imported here: `limits` and `fallbacks` are read before torch is loaded.
"""
