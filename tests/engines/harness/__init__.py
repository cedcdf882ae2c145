"""What the shared engine suite is made of. Nothing here imports an engine."""
