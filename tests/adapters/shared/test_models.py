import pytest

from dlpatch.engines.shared.models import undo_for


@pytest.mark.parametrize("architecture", ["Llama", "Acme"])
def test_the_undo_gives_an_architecture_its_entry_back_and_leaves_the_others(architecture):
    models = {"Llama": "the engine's"}
    undo = undo_for(models, architecture)
    models.update({architecture: "the pack's", "Later": "another pack's"})
    undo()
    assert models == {"Llama": "the engine's", "Later": "another pack's"}
