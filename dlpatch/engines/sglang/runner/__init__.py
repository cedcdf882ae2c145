"""Running one step of SGLang: its batch and its graphs."""
