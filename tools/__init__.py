"""Scripts for the maintainers of dlpatch. They are not part of the wheel."""

from _dlpatch_entry import passive_import

# The tools only read dlpatch. A plain import would ask for patches, here and in every child process.
passive_import()
