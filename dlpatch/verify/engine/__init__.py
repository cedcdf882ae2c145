"""The side of the engine: what it is asked, and how it is watched."""
