"""The parts of a layer that are the same in every engine, and the binder that puts layers on them."""
