"""lmdeploy's layer implementations, on the kernels.

Each takes a context and then the arguments of lmdeploy's builder. Most are not told their dtype, so they
choose their kernels at their first call, which is in the warm-up.
"""
