"""The platform plugin that SGLang loads unasked. It imports nothing, so it has no error to swallow."""

#: The platform's class, for as long as dlpatch's adapter has SGLang choose one.
offered: str | None = None


def platform() -> str | None:
    """Returns the path of the platform class, or None to leave the choice to SGLang."""
    return offered
