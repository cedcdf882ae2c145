"""How child processes get the patches of their parent."""
