"""SGLang's layers on the vendor's kernels."""
