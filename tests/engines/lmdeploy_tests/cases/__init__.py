"""Pairs of a patch and its scenario, by topic. `test_patches.py` finds every module here.

A module has `SCENARIOS`, and may have `ONLY_WHERE_PATCHED` and `LONG`, all in the form of that file's own. It
must not import dlpatch or lmdeploy.
"""
