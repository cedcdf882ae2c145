"""The Triton tier: kernels in plain Triton, for any device that has a backend for it.

`tier.KERNELS` lists them. In a kernel, a name in capitals is fixed at compilation, and so is an argument that
is None. No launch depends on a value on the device, so a graph can record every one.
"""
