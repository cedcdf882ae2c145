"""One server has the tower and another the language model. Together they answer as transformers does."""

from contextlib import contextmanager

import pytest
import requests

from tests.engines.harness.checks import questions
from tests.engines.harness.media import Question, image, words
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, is_before
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import Child, EngineError
from tests.engines.sglang_tests.generation.calls import refusal_of
from tests.engines.sglang_tests.rig.patch_list import without

pytestmark = [
    pytest.mark.long,
    pytest.mark.needs("encoder_nodes"),
    pytest.mark.skipif(is_before("sglang", "0.5.23"), reason="It is refused."),
]


@contextmanager
def encoder_node(target, family, **environment):
    """Gives its address and what it observed. It has none of the routes that `target.serve` asks."""
    arguments, port = {"server_arguments": ["--encoder-only"], "environment": environment}, free_port()
    options = Options(checkpoint(family), target.dtypes[0], **arguments)
    url, command = f"http://127.0.0.1:{port}", target.command(*target.driver.server_command(options, port))

    def is_up():
        try:
            return requests.get(f"{url}/health", timeout=60).ok
        except requests.ConnectionError:
            return False

    with target._start(Child, command, options) as (child, observed):
        child.wait_for(is_up, "the encoder answered")
        yield url, observed


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_images_through_the_chat_api(target, family):
    with encoder_node(target, family) as (url, observed):
        flags = ["--language-only", "--encoder-urls", url, "--encoder-bootstrap-port", str(free_port())]
        sizes = {"cache_tokens": 2048, "max_length": 512}
        with target.serve(
            Options(checkpoint(family), target.dtypes[0], server_arguments=flags, **sizes)
        ) as server:
            model = server.model
            # The second has the same tokens as the first: a cached prefix must not stand in for it.
            for images in ([(3, 5, 1)], [(3, 5, 2)], [(2, 2, 3), (4, 3, 4)], []):
                question = Question(*(image(model, *size) for size in images), words(model, 9, len(images)))
                chat = server.endpoint("chat")
                answers = chat.complete([], questions.SAMPLING, messages=question.messages())
                questions.assert_right(model, [question], answers, server.dtype)
        assert "vision_attention" in observed.ops()


@pytest.mark.on_host
def test_without_its_patch_the_tower_is_on_no_kernel(target):
    with encoder_node(target, "qwen2_5_vl", **without("bind_encoder")) as (_, observed):
        assert "vision_attention" not in observed.ops()


@pytest.mark.on_host
def test_without_its_patch_the_checkpoint_is_refused(target):
    node = encoder_node(target, "qwen2_5_vl", **without("only_tower_weights"))
    with pytest.raises(EngineError, match="does not use these tensors"), node:
        pass


@pytest.mark.on_host
def test_another_model_is_refused(bench):
    arguments = {"encoder_only": True}
    assert "an encoder node for Qwen2VL" in bench(refusal_of, "qwen2_vl", arguments)
    assert not bench(refusal_of, "qwen2_vl", arguments, **without("check_encoder_nodes"))
