"""vLLM's spelling of what `suite/features/training` asks."""


def arguments(level):
    return {"enable_sleep_mode": True}


def sleep(llm, level):
    llm.sleep(level)


def wake(llm, tags):
    llm.wake_up(tags)


def update(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()
