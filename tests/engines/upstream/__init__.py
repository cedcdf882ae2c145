"""The engines' own tests, those that need only small models, run under dlpatch."""
