"""The survey: every architecture that an engine and transformers share is right, or is refused by name."""
