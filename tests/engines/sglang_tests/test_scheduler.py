"""The prefill patch on the real scheduler, over seeded workloads."""

import pytest

from tests.engines.harness.checks import scheduling
from tests.engines.harness.running.processes import EngineError
from tests.engines.sglang_tests.rig.bench import CAPACITY, Rig

pytestmark = pytest.mark.on_host

ISOLATION = "sglang.isolate_cached_prefill"


def run_workloads(scheduler, check, seeds):
    check(lambda capacity: Rig(scheduler), CAPACITY, seeds)


def ask_for_mixed_chunks(scheduler):
    from sglang.srt.server_args import ServerArgs

    ServerArgs(model_path=scheduler.model_config.model_path, enable_mixed_chunk=True).resolve_once()


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.long)], ids=str)
def test_a_cached_prefill_runs_alone_and_nothing_starves(bench, seeds):
    bench(run_workloads, scheduling.check_isolation, seeds, DLPATCH_ENABLE=ISOLATION)


def test_without_the_patch_it_shares_a_step(bench):
    bench(run_workloads, scheduling.check_mixing, range(10))


def test_mixed_chunks_are_refused_only_with_the_patch(bench):
    bench(ask_for_mixed_chunks)
    with pytest.raises(EngineError, match="does not support `--enable-mixed-chunk`"):
        bench(ask_for_mixed_chunks, DLPATCH_ENABLE=ISOLATION)
