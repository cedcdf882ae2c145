"""The vLLM adapter. `pack` declares the patches; every other module is loaded through them."""
