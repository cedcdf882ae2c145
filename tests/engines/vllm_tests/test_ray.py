"""The Ray executor on a two-node cluster that was started beforehand."""

from importlib.metadata import distribution

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running import ray_cluster
from tests.engines.harness.running.processes import EngineError, python_path
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, pytest.mark.simulator, since("0.35")]


def cluster(target, **worker_environment):
    return ray_cluster.two_nodes(
        target, target.ray_resource, {"VLLM_HOST_IP": ray_cluster.WORKER, **worker_environment}
    )


def on_ray(target, environment):
    environment = environment | IN_PROCESS | {"VLLM_HOST_IP": ray_cluster.HEAD}
    arguments = {"distributed_executor_backend": "ray"}
    return target.offline(
        small(target, "llama", ranks=2, engine_arguments=arguments, environment=environment)
    )


def count_nodes(llm):
    workers = llm.llm_engine.engine_core.engine_core.model_executor.ray_worker_handles
    return len({worker.node_id for worker in workers})


def test_two_nodes_give_transformers_tokens(target):
    with cluster(target) as environment, on_ray(target, environment) as engine:
        assert engine.run(count_nodes) == 2
        situations.batched(engine)
        situations.chunked_prefill(engine)
        assert len(engine.observed.ranks()) == 2 and engine.observed.has_reduced()


def test_a_worker_with_another_release_stops_the_start(target, tmp_path):
    installed = distribution("vllm")
    other = f"{installed.version}.post9"
    (tmp_path / "vllm").symlink_to(installed.locate_file("vllm"))
    (tmp_path / f"vllm-{other}.dist-info").mkdir()
    (tmp_path / f"vllm-{other}.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {other}\n")
    with (
        cluster(target, PYTHONPATH=python_path(tmp_path)) as environment,
        pytest.raises(EngineError, match=f"it has vllm {other} and the driver"),
        on_ray(target, environment),
    ):
        pass
