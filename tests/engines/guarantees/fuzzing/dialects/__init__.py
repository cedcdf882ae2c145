"""One module for each engine, with `dialect = ...`, a `Dialect`."""
