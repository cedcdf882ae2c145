"""Strict stand-ins for vendor libraries that cannot be installed without the vendor's hardware.

Put a vendor's folder on PYTHONPATH, after the checkout. Tensors stay on the host. Each function checks the
shapes, dtypes and layouts that the vendor's public source or documentation demands, and computes its result
without dlpatch's code. They follow the newest release that was read, or the one that
`running.as_release` names.
"""
