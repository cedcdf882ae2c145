"""How lmdeploy takes adapters."""

import asyncio
from dataclasses import replace
from functools import partial

from tests.engines.lmdeploy_tests.driver import async_engine_of, complete


def with_adapters(options, adapters):
    folders = {each.name: each.folder for each in adapters}
    return replace(
        options,
        engine_arguments={"adapters": folders, **options.engine_arguments},
        server_arguments=[*options.server_arguments, "--adapters", *map("=".join, folders.items())],
    )


def served_name(server, adapter):
    return adapter.name


class _WithAdapter:
    """An `AsyncEngine` whose requests all name one adapter."""

    def __init__(self, engine, name):
        self._engine = engine
        takes_it = "preprocess" if hasattr(engine, "preprocess") else "generate"
        setattr(self, takes_it, partial(getattr(engine, takes_it), adapter_name=name))

    def __getattr__(self, name):
        return getattr(self._engine, name)


def generate(engine, requests, adapters):
    async def complete_all():
        engines = [_WithAdapter(async_engine_of(engine), each and each.name) for each in adapters]
        return await asyncio.gather(*map(complete, engines, requests))

    return asyncio.run_coroutine_threadsafe(complete_all(), engine.internal_thread.loop).result(120)
