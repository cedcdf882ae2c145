"""The one reader of quantised checkpoints. It knows no engine and no vendor.

`description` finds the format, a module in `formats` says how each layer is stored, and unpacking a layer
gives a `Weight` for one of the quantised ops.
"""
