"""A worker that Ray has put on another node must not wait on its own loopback."""

from types import SimpleNamespace

import pytest

from dlpatch.engines.vllm import launch
from dlpatch.errors import ConfigurationError


def launched(address):
    parallel = SimpleNamespace(
        data_parallel_master_ip=address,
        data_parallel_size=2,
        data_parallel_size_local=2,
        distributed_executor_backend="ray",
    )
    config = SimpleNamespace(parallel_config=parallel, additional_config={})
    launch.notes(config)
    return config


def test_only_a_worker_that_cannot_reach_the_address_stops_the_start(monkeypatch):
    on_loopback, on_network = launched("127.0.0.1"), launched("192.0.2.1")
    launch.require_way_to_replicas(on_loopback)
    monkeypatch.setattr(launch.socket, "gethostname", lambda: "another")
    launch.require_way_to_replicas(on_network)
    with pytest.raises(ConfigurationError, match="Set `data_parallel_address`"):
        launch.require_way_to_replicas(on_loopback)
