"""Functions that run on the real engine, in the process that `child.py` starts. Each raises if it fails."""
