"""The side of transformers, which runs in a process without patches."""
