"""SGLang's states, windows and sparse attention."""
