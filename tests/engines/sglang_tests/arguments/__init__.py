"""What becomes of each of SGLang's options."""
