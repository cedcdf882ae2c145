"""SGLang's layers with a recurrent state, on the kernels."""
