"""Ray workers get the driver's patches, on a cluster that was started without dlpatch's variables."""

import sys
from importlib.util import find_spec

import pytest

from tests.support.project import PLUS_ONE

pytestmark = [pytest.mark.ray, pytest.mark.long]

DRIVER = """
    import pathlib, sys
    import ray
    from ray.cluster_utils import Cluster

    node = dict(node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    cluster = Cluster(True, head_node_args=node)
    try:
        sys.path.append("private")
        import acme, toy
        from dlpatch.runtime.children import state

        # As if dlpatch lay at another path on the workers' machine.
        state.SITE_FOLDER = sys.argv[1] or state.SITE_FOLDER
        ray.init(address=cluster.address, runtime_env={"env_vars": {"MINE": "kept"}})

        @ray.remote(max_calls=1, max_retries=0)
        def work():
            import os, toy
            return toy.scale(1), os.environ["MINE"]

        assert ray.get(work.remote()) == (3, "kept")
        metadata = pathlib.Path("site/toy-0.dist-info/METADATA")
        metadata.write_text(metadata.read_text().replace("1.2.0", "1.3.0"))
        with refused("toy 1.3.0 and the driver 1.2.0"):
            ray.get(work.remote())
    finally:
        ray.shutdown()
        cluster.shutdown()
"""
# Ray listens on every interface and asks cloud metadata addresses, so it gets a network of only loopback.
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))\n"
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


@pytest.mark.parametrize("site_folder", ["", "/elsewhere"])
def test_workers_get_the_drivers_patches_or_refuse(project, site_folder):
    assert find_spec("ray"), "This test needs Ray. Install it, or leave the test out with -m 'not ray'."
    isolated = ["unshare", "--map-root-user", "--net"]
    if project.run(*isolated, "true", code=None).returncode:
        pytest.skip("this machine allows no network namespace")
    project.pack(PLUS_ONE, folder=project.root / "private")
    project.write({"driver.py": "    from helpers import *" + DRIVER}, project.root)
    command = [*isolated, sys.executable, "-c", LOOPBACK_UP, "driver.py", site_folder]
    inward = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    project.run(*command, HOME=str(project.root), **inward)
