"""The size of the cache, the context, and the store at which ranks meet."""

import argparse
import copy
import tempfile

import lmdeploy
import psutil
import pytest

from dlpatch.engines.shared.resources.defaults import is_default
from tests.engines.guarantees.machine.starts import beyond_loopback
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.lmdeploy_tests.driver import async_engine_of, driver


def only_what_was_left_out_is_a_default():
    from lmdeploy.archs import autoget_backend_config
    from lmdeploy.cli.utils import ArgumentHelper

    def pytorch_config(options):
        names = {"cache_block_seq_len": "block_size"}
        return lmdeploy.PytorchEngineConfig(**{names.get(name, name): options[name] for name in options})

    def values(**given):
        parser = argparse.ArgumentParser()
        ArgumentHelper.cache_max_entry_count(parser)
        ArgumentHelper.cache_block_seq_len(parser)
        flags = parser.parse_args([f"--{name.replace('_', '-')}={given[name]}" for name in given])
        chosen = autoget_backend_config(checkpoint("qwen2"), lmdeploy.TurbomindEngineConfig(**given))
        converted = chosen[1] if isinstance(chosen, tuple) else chosen  # 0.11 does not name the backend
        configs = copy.deepcopy([pytorch_config(given), pytorch_config(vars(flags)), converted])
        return [value for config in configs for value in (config.cache_max_entry_count, config.block_size)]

    left_out, named = values(), values(cache_max_entry_count=0.8, cache_block_seq_len=64)
    assert left_out == named
    assert all(map(is_default, left_out)), "the default looks like the user's"
    assert not any(map(is_default, named))


def the_models_context_is_a_default():
    from lmdeploy.archs import get_model_arch
    from lmdeploy.utils import _get_and_verify_max_len

    context = _get_and_verify_max_len(get_model_arch(checkpoint("qwen2"))[1], None)
    assert context == 2048 and is_default(context), "the default looks like the user's"


def the_context_is_lowered_to_the_cache():
    pipeline = driver.start(Options(checkpoint("qwen2"), "float32", cache_tokens=512))
    context = async_engine_of(pipeline).session_len
    driver.stop(pipeline)
    assert context == 512 - 16, f"the server accepts {context} tokens"


def a_store_stays_on_loopback():
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True)
    wide = {each.port for each in beyond_loopback([psutil.Process()])}
    assert store.port not in wide, "the store listens on every interface"


def gguf_is_refused():
    with tempfile.NamedTemporaryFile(suffix=".gguf", buffering=0) as file:
        file.write(b"GGUF" + bytes(60))
        with pytest.raises(Exception) as failure:
            lmdeploy.pipeline(file.name)
    assert "does not support the GGUF checkpoint" in str(failure.value), "the error hides the cause"
