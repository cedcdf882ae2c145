"""A pack and a vendor such as users write, for the tests to load."""
