"""The Ray executor on a two-node cluster that was started beforehand."""

from contextlib import contextmanager

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.running import ray_cluster
from tests.engines.harness.running.processes import EngineError, python_path
from tests.engines.harness.target import Target
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import engine_of
from tests.engines.lmdeploy_tests.switching import each_without, switched_off
from tests.engines.lmdeploy_tests.test_verdict import copy_of_lmdeploy
from tests.vendors.example import announce_vendor

pytestmark = pytest.mark.long

# By patch: the error that ends the start without it.
RAY_FAILURES = {
    "vendor_ray_resource": r"(?s)in get_device_str.*Unsupported device type",
    "order_ray_workers": r"(?s)in _init_distributed_environment_by_device.*Unsupported device type",
    "bind_ray_worker": "no device is bound",
    "first_collective_on_device": r"(?s)in warmup_dist.*(CUDA|NVIDIA)",
}


@contextmanager
def on_ray(target, cluster, **variables):
    options = situations.small_options(
        target,
        "llama",
        "float16",
        ranks=2,
        engine_arguments={"distributed_executor_backend": "ray"},
        environment=cluster | variables,
    )
    with target.offline(options) as engine:
        yield engine


def nodes_of_workers(engine):
    import ray

    workers = engine_of(engine).executor.workers
    return ray.get([worker.get_node_ip.remote() for worker in workers])


@pytest.mark.simulator
def test_two_nodes_give_transformers_tokens(target):
    with ray_cluster.two_nodes(target, target.ray_resource) as cluster, on_ray(target, cluster) as engine:
        assert engine.run(nodes_of_workers) == [ray_cluster.HEAD, ray_cluster.WORKER]
        answers = situations.answer(engine, [random_prompt(n, "ray") for n in (9, 150)], [40, 8], logprobs=3)
        compare.assert_all_greedy(engine.model, answers, "float16")
        assert engine.observed.has_reduced()


@pytest.mark.simulator
def test_a_worker_with_another_release_stops_the_start(target, tmp_path):
    copy_of_lmdeploy(tmp_path, "0.18.99")
    with (
        ray_cluster.two_nodes(target, target.ray_resource, {"PYTHONPATH": python_path(tmp_path)}) as cluster,
        pytest.raises(EngineError, match=r"it has lmdeploy 0\.18\.99 and the driver"),
        on_ray(target, cluster),
    ):
        pass


@pytest.fixture(scope="module")
def acme_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    announce_vendor(folder, "acme", f"{__package__}.packs.ray_vendor")
    acme = Target("lmdeploy", "acme")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("PYTHONPATH", python_path(folder))
        with ray_cluster.two_nodes(acme, "ACME") as cluster:
            yield acme, cluster


@pytest.mark.on_host
def test_a_vendor_that_lmdeploy_does_not_know_runs(acme_cluster):
    with on_ray(*acme_cluster) as engine:
        situations.answer(engine, [random_prompt(9, "ray")], [4])


@pytest.mark.on_host
@each_without(*RAY_FAILURES)
def test_such_a_vendor_needs_each_patch(acme_cluster, without):
    with (
        pytest.raises(EngineError, match=RAY_FAILURES[without]),
        on_ray(*acme_cluster, **switched_off(without)),
    ):
        pass


@pytest.mark.on_host
def test_the_engine_may_be_an_actor(acme_cluster):
    acme, cluster = acme_cluster
    arguments = {"enable_mp_engine": True, "mp_engine_backend": "ray"}
    options = situations.small_options(
        acme, "llama", "float32", ranks=2, engine_arguments=arguments, environment=cluster
    )
    with acme.offline(options) as engine:
        situations.alone(engine)
        assert len(engine.observed.ranks()) == 2 and engine.child.process.pid not in engine.observed.ranks()
