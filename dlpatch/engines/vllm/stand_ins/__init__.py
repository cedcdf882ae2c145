"""Plain torch in place of the Triton kernels of vLLM's runner, for a vendor without Triton.

Each has the arguments of what it stands for, and none waits for the device.
`patches/stand_ins.py` lists them.
"""
