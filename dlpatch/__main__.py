"""Runs the command line for `python -m dlpatch`."""

import sys

from dlpatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
