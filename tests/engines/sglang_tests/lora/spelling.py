"""How SGLang takes adapters."""

from dataclasses import replace
from types import SimpleNamespace

from tests.engines.harness.checks.situations import small_options
from tests.engines.harness.protocol import is_before
from tests.engines.sglang_tests.driver import driver


def with_adapters(options, adapters):
    paths = [f"{each.name}={each.folder}" for each in adapters]
    return replace(
        options,
        engine_arguments={"lora_paths": paths, **options.engine_arguments},
        server_arguments=[*options.server_arguments, "--lora-paths", *paths],
    )


def open_to_any(target, family, slots, host_slots, **more):
    """Returns the options of a start without adapters, which takes any of rank 16."""
    old = is_before("sglang", "1")
    names = ("max_loras_per_batch", "max_loaded_loras") if old else ("max_device_loras", "max_host_loras")
    sizes = {"max_lora_rank": 16, **dict(zip(names, (slots, host_slots), strict=True))}
    flags = [word for name, size in sizes.items() for word in ("--" + name.replace("_", "-"), str(size))]
    return small_options(
        target,
        family,
        target.dtypes[0],
        engine_arguments={"enable_lora": True, "lora_target_modules": ["all"], **sizes, **more},
        server_arguments=["--enable-lora", "--lora-target-modules", "all", *flags],
    )


def served_name(server, adapter):
    return f"{server.name}:{adapter.name}"


def generate(engine, requests, adapters):
    names = iter([each and each.name for each in adapters])

    def adapted(**arguments):
        return engine.async_generate(**arguments, lora_path=next(names))

    answers = driver.generate(SimpleNamespace(loop=engine.loop, async_generate=adapted), requests)
    return [answer for (answer,) in answers]
