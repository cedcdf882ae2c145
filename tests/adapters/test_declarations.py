"""What the built-in packs declare keeps `dlpatch check` and other packs informed."""

import ast

from tests.support.processes import ROOT


def test_no_wrapper_is_a_replacement_in_disguise():
    """It would hide a user's replacement of the same function, and a change in the original."""
    ignoring = [
        node.name
        for path in (ROOT / "dlpatch").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if any(ast.unparse(each).startswith("pack.wrap") for each in getattr(node, "decorator_list", ()))
        and not any(getattr(part, "id", None) == node.args.args[0].arg for part in ast.walk(node))
    ]
    assert ignoring == []
