def pytest_ignore_collect(config):
    """These modules import vLLM's own tests, which need it installed."""
    return config.getoption("engine") != "vllm" or None
