"""The speed of a vendor's kernels on its card, as shares of what that card can do."""
