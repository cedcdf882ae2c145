"""Scripts for the maintainers of dlpatch. They are not part of the wheel."""
