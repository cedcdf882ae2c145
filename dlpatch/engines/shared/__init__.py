"""Code that every adapter uses. It imports no engine."""
