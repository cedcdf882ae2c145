"""Packs that each bring one fault, for `dlpatch verify` to find. PLANTED_ENGINE names their engine."""
