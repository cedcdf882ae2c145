"""A support table decides what is refused, and with which words."""

import pytest

from dlpatch.engines.shared.features import TITLES
from dlpatch.engines.shared.support import WORKS, Absent, Refused, Support, Works
from dlpatch.errors import DeclarationError, UnsupportedError
from tests.support.processes import python

NO_LORA = Refused("No op takes adapters.", settings=("enable_lora", "lora_paths"))


def table(rows):
    return Support("Toy", dict.fromkeys(TITLES, WORKS) | rows)


def test_a_refusal_names_the_feature_its_reason_and_the_setting():
    with pytest.raises(UnsupportedError) as refusal:
        table({"lora": NO_LORA}).check_settings({"lora_paths": ["a"]}.get, "--{}".format)
    assert str(refusal.value) == (
        "dlpatch does not support this feature of Toy: LoRA. No op takes adapters. Leave out `--lora_paths`."
    )


def test_a_rows_own_remedy_comes_before_the_callers():
    support = table({"fp8": Refused("There is no op.", "Use AWQ.")})
    assert support.refusal("fp8", "Give up.").endswith("There is no op. Use AWQ.")


@pytest.mark.parametrize("lifted", [WORKS, Absent("The engine has none.")])
def test_lifting_a_refusal_is_one_edit(lifted):
    checks = [lambda s: s.require("lora"), lambda s: s.check_settings({"enable_lora": True}.get)]
    before, after = table({"lora": NO_LORA}), table({"lora": lifted})
    for check in checks:
        with pytest.raises(UnsupportedError, match="LoRA"):
            check(before)
        check(after)
    assert (before.refused(), after.refused(), after.refusal("lora")) == ({"lora": NO_LORA}, {}, None)


def test_the_narrowest_row_answers():
    in_server, in_chat, in_mistral = Works("server"), Works("chat"), Works("mistral")
    support = table({"server:n": in_server, "chat:n": in_chat, "mistral:n": in_mistral})
    rows = [support.row("n", scope) for scope in ("", "offline", "completions", "chat", "mistral", "llama")]
    assert rows == [WORKS, WORKS, in_server, in_chat, in_mistral, WORKS]


def test_a_table_must_answer_for_every_shared_feature():
    with pytest.raises(DeclarationError, match="no row for lora"):
        Support("Toy", {key: WORKS for key in TITLES if key != "lora"})


@pytest.mark.parametrize("key", ["teleport", "nowhere:n"])
def test_a_misspelt_key_is_an_error(key):
    with pytest.raises(DeclarationError, match=key):
        table({key: WORKS})


def test_an_engines_own_feature_brings_its_title():
    assert table({"teleport": Works(title="Teleporting")}).title("teleport") == "Teleporting"


def test_the_engines_tables_load_without_torch():
    script = (
        "import sys\n"
        "from dlpatch.engines.lmdeploy import support\n"
        "from dlpatch.engines.sglang import support\n"
        "from dlpatch.engines.vllm import support\n"
        "assert 'torch' not in sys.modules"
    )
    python("-c", script)
