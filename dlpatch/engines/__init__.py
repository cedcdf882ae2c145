"""One adapter an engine: each maps its engine's seams onto `dlpatch.kernels`."""
