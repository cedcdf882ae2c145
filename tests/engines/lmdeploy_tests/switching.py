"""Switches single patches off for tests, and keeps the list of the patches that have such a test."""

import pytest

TESTED = set()


def each_without(*patches, and_with_all=False):
    """Runs a test once for each patch, which it gets as `without`. With `and_with_all`, also with None."""
    TESTED.update(patches)
    return pytest.mark.parametrize("without", [None, *patches] if and_with_all else patches)


def switched_off(patch):
    """Returns the variables that switch the patch off, or none for None."""
    return {"DLPATCH_DISABLE": f"lmdeploy.{patch}"} if patch else {}
