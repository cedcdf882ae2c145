"""What the tests run inside SGLang, and what they read from its source."""
