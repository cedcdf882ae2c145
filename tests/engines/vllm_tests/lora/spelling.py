"""How vLLM takes adapters."""

from dataclasses import replace

from tests.engines.vllm_tests.own_runner import in_engine


def with_adapters(options, adapters):
    modules = [f"{each.name}={each.folder}" for each in adapters]
    flags = ["--enable-lora", "--max-loras", "3", "--lora-modules", *modules]
    return replace(
        options,
        engine_arguments={"enable_lora": True, "max_loras": 3, **options.engine_arguments},
        server_arguments=[*options.server_arguments, *flags],
    )


def served_name(server, adapter):
    return adapter.name


def generate(llm, requests, adapters):
    return in_engine.generate(llm, requests, [each and each.folder for each in adapters])
