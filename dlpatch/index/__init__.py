"""Package indexes: their settings, their wheels, and reading parts of a remote wheel."""
