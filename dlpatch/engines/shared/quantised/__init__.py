"""Loads quantised checkpoints through an engine's loader for float weights.

The engine builds its float model, with `matrix.hold_place` on the weights that may be quantised. Its loader
gets one `lazy.LazyWeight` for each quantised layer, and renames, splits and shards it as usual. `matrix`
notes which rows and columns arrive where, and `packing` gives just those to the kernels. So no adapter knows
a format, and no format knows how an engine names or shards its layers. `load.QuantisedLoad` is the way in.
"""
