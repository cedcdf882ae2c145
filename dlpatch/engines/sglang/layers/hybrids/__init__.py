"""The bindings that only one family of hybrid models needs."""
