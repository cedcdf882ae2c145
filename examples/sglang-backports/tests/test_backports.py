"""The same tests pass on 0.4.4, by the pack, and on 0.4.4.post2, where it is skipped."""

import itertools

import pytest
import sglang
from sglang.lang.backend.base_backend import BaseBackend
from sglang.lang.chat_template import get_chat_template

NEEDS_THE_PACK = sglang.__version__ != "0.4.4.post2"


class CountingBackend(BaseBackend):
    """Answers 1, 2, 3 and so on: as many at once as it is asked for."""

    def __init__(self):
        super().__init__()
        self.numbers = map(str, itertools.count(1))

    def generate(self, s, sampling_params):
        samples = list(itertools.islice(self.numbers, sampling_params.to_srt_kwargs().get("n", 1)))
        return samples if len(samples) > 1 else samples[0], {}


@pytest.fixture
def report(apply_pack):
    return apply_pack("sglang_backports.pack", vendor="none")


def ask(step):
    @sglang.function
    def program(s):
        s += "Count: " + step

    return program


def test_the_patches_apply_only_before_post2(report):
    states = {patch.state for patch in report.patches if patch.id.startswith("backports.")}
    assert states == {"applied" if NEEDS_THE_PACK else "skipped"}


@pytest.mark.parametrize(
    ("model", "template"),
    [
        ("openbmb/MiniCPM-V-2_6", "minicpmv"),
        ("openbmb/MiniCPM-o-2_6", "minicpmo"),
        ("/models/minicpm-o-2_6", "minicpmo"),
        ("openbmb/MiniCPM3-4B", "default"),
        ("/minicpm/granite-3.1-instruct", "granite-3-instruct"),
        ("lmsys/vicuna-7b", "vicuna_v1.1"),
    ],
)
def test_chat_templates(report, model, template):
    from sglang.lang.backend.runtime_endpoint import get_chat_template_by_model_path

    assert get_chat_template_by_model_path(model) is get_chat_template(template)


@pytest.mark.parametrize("name", ["gen", "gen_int", "gen_string"])
def test_a_step_takes_n(report, name):
    state = ask(getattr(sglang, name)("answer", n=3)).run(backend=CountingBackend())
    assert (state["answer"], state.text()) == (["1", "2", "3"], "Count: 1")


def test_a_run_takes_n_and_a_step_overrides_it(report):
    assert ask(sglang.gen("answer")).run(n=2, backend=CountingBackend())["answer"] == ["1", "2"]
    assert ask(sglang.gen("answer", n=1)).run(n=2, backend=CountingBackend())["answer"] == "1"
    assert ask(sglang.gen("answer")).run(backend=CountingBackend())["answer"] == "1"


def test_a_batch_takes_n(report):
    states = ask(sglang.gen("answer")).run_batch([{}, {}], n=2, backend=CountingBackend(), num_threads=2)
    assert [len(state["answer"]) for state in states] == [2, 2]
    assert sorted(sample for state in states for sample in state["answer"]) == ["1", "2", "3", "4"]


def test_without_the_pack():
    from sglang.lang.chat_template import get_chat_template_by_model_path

    expected = "minicpmv" if NEEDS_THE_PACK else "default"
    assert get_chat_template_by_model_path("openbmb/MiniCPM3-4B").name == expected
