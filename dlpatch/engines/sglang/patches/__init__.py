"""The declarations. None imports torch or SGLang until one of its patches runs."""
