"""A model starts with no options. A context or a cache size that the user names is honoured or refused."""

import re
from dataclasses import replace

import pytest

from tests.engines.guarantees.machine.starts import GIB, cache_bytes, pretending
from tests.engines.harness.checks import situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.protocol import Options, Request, Sampling, is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt

pytestmark = pytest.mark.on_host

# 28 layers of 8 heads of 128 in 16 bits, as in Qwen3-0.6B.
TOKEN_BYTES = 28 * 2 * 8 * 128 * 2
# By engine: the option for a share of the memory, and a value that is also a default.
DEFAULT_SHARES = {
    "lmdeploy": ("cache_max_entry_count", 0.8),
    "vllm": ("gpu_memory_utilization", 0.92),
    "sglang": ("mem_fraction_static", 0.8),
}


def hungry_architecture(context, window=None):
    """Returns a tiny model with a real one's cache."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 28, "head_dim": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    family = ("MistralForCausalLM", "mistral") if window else ("Qwen3ForCausalLM", "qwen3")
    config = architectures.base_config(
        *family, max_position_embeddings=context, sliding_window=window, **sizes, **heads
    )
    return architectures.dense(config, head_norms=not window)


def hungry_model(context, window=None):
    return custom_checkpoint("hungry", *hungry_architecture(context, window))


def lowered_contexts(engine):
    found = re.findall(r"context is lowered from (\d+) tokens to (\d+)", engine.child.output())
    return [(int(wanted), int(context)) for wanted, context in found]


def test_a_context_that_the_cache_cannot_hold_is_lowered_and_can_be_filled(target):
    with target.offline(Options(checkpoint("qwen2"), "float32", cache_tokens=256)) as engine:
        ((wanted, context),) = lowered_contexts(engine)
        assert wanted == 2048 and 256 - 32 <= context <= 256
        situations.generate(engine, [random_prompt(context - 12, "full")], [10])
        with pytest.raises(EngineError, match=r"(?i)length"):
            engine.generate([Request(random_prompt(context + 1, "over"), Sampling(1))])


@pytest.mark.long
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"max_length": 1 << 20}, rf"leave room for \d+ tokens, but .* asks for {1 << 20}"),
        ({"cache_tokens": 1 << 20}, "asks for a cache of .* but a rank has only"),
    ],
    ids=["context", "cache"],
)
def test_a_size_that_the_user_named_is_refused_if_it_does_not_fit(target, sizes, message):
    """Either would take 112 GiB."""
    options = Options(hungry_model(1 << 20), environment=pretending(GIB), **sizes)
    with pytest.raises(EngineError, match=message), target.offline(options):
        pass


@pytest.mark.long
def test_a_context_beside_a_smaller_cache_is_refused_or_lowered_as_in_the_engine(target):
    options = Options(checkpoint("qwen2"), "float32", cache_tokens=256, max_length=1024)
    if target.engine == "vllm":
        with pytest.raises(EngineError, match=r"256 tokens, but .* asks for 1024"), target.offline(options):
            pass
    else:
        with target.offline(options) as engine:
            ((wanted, context),) = lowered_contexts(engine)
            assert wanted == 1024 and 256 - 32 <= context <= 256


@pytest.mark.long
@pytest.mark.parametrize("window", [None, pytest.param(4096, marks=pytest.mark.engine("vllm"))])
def test_the_default_cache_grows_to_hold_one_context(target, window):
    """The vendor's default is a quarter of the memory, which is 4,681 tokens."""
    with target.offline(Options(hungry_model(6144, window), environment=pretending(2 * GIB))) as engine:
        situations.generate(engine, [random_prompt(12, "grown")], [4])
        assert 6144 <= cache_bytes(engine) / TOKEN_BYTES < 6144 + 256
        assert lowered_contexts(engine) == []


@pytest.mark.long
def test_a_server_on_a_small_machine_starts_with_no_options_and_tells_its_context(target):
    """One whole context would take 4.4 GiB."""
    with target.serve(Options(hungry_model(40960), environment=pretending(GIB))) as server:
        api = server.endpoint("completions")
        assert api.complete(random_prompt(12, "small"), Sampling(4))[0].finish_reason == "length"
        ((wanted, context),) = lowered_contexts(server)
        assert wanted == 40960 and 0.4 * GIB < context * TOKEN_BYTES <= cache_bytes(server) <= 0.8 * GIB
        assert getattr(server.client.models.list().data[0], "max_model_len", context) == context
        if not target.driver.too_long_is_a_finish_reason:
            with pytest.raises(EngineError, match=r"^400"):
                api.complete(random_prompt(context + 1, "over"), Sampling(1))


@pytest.mark.long
def test_a_share_that_equals_the_default_is_honoured(target):
    name, share = DEFAULT_SHARES[target.engine]
    options = Options(checkpoint("qwen2"), "float32", max_length=256, chunk_tokens=256)
    options = replace(options, engine_arguments={name: share}, environment=pretending(GIB / 2))
    with target.offline(options) as engine:
        situations.generate(engine, [random_prompt(12, "share")], [4])
        assert cache_bytes(engine) == pytest.approx(share * GIB / 2, rel=0.05)


@pytest.mark.long
@pytest.mark.engine("vllm")
def test_vllm_does_not_start_without_fit_context(target):
    options = Options(
        checkpoint("qwen2"), cache_tokens=256, environment={"DLPATCH_DISABLE": "vllm.fit_context"}
    )
    with pytest.raises(EngineError, match="larger than the available KV cache"), target.offline(options):
        pass


@pytest.mark.long
@pytest.mark.engine("sglang")
def test_sglang_advertises_the_models_context_without_adopt_context(target):
    environment = {"DLPATCH_DISABLE": "sglang.adopt_context"}
    with target.serve(Options(checkpoint("qwen2"), cache_tokens=256, environment=environment)) as server:
        assert lowered_contexts(server) and server.client.models.list().data[0].max_model_len == 2048


def shares_chosen(llm, model):
    """Tells for each way to configure vLLM whether its share of the memory counts as the user's."""
    from vllm import AsyncEngineArgs, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from dlpatch.engines.vllm import launch

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    ways = {
        "arguments": EngineArgs(model),
        "async": AsyncEngineArgs(model),
        "flags": AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model])),
        "named": EngineArgs(model, gpu_memory_utilization=DEFAULT_SHARES["vllm"][1]),
    }
    configs = {way: each.create_engine_config() for way, each in ways.items()}
    configs["LLM"] = llm.llm_engine.vllm_config
    return {way for way, config in configs.items() if launch.notes(config).get("chose_memory_share", True)}


@pytest.mark.long
@pytest.mark.engine("vllm")
@pytest.mark.skipif(not is_before("vllm", "0.34"), reason="Later releases have no default share.")
@pytest.mark.parametrize(
    ("without", "mistaken"),
    [
        (None, set()),
        ("mark_default_share", {"LLM"}),
        ("note_default_share", {"arguments", "async", "LLM", "flags"}),
    ],
    ids=str,
)
def test_vllm_tells_its_default_share_from_the_users(target, without, mistaken):
    environment = {"DLPATCH_DISABLE": f"vllm.{without}"} if without else {}
    options = Options(checkpoint("qwen2"), cache_tokens=256, environment=environment)
    with target.offline(options) as engine:
        assert engine.run(shares_chosen, engine.model) == {"named", *mistaken}
