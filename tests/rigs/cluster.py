"""A real two-node Ray cluster on loopback, which contacts nothing. Import this before Ray."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from subprocess import PIPE

# Without the first setting, Ray looks up the route to a public address and then listens on every interface.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled")


class TwoNodes:
    def __init__(self, process, home):
        self.process, self.home = process, home
        self.address = self._reply()

    def _reply(self):
        return next(line.split()[1] for line in self.process.stdout if line.startswith("ready "))

    def kill_second_node(self):
        print("kill", file=self.process.stdin, flush=True)
        self._reply()


@contextmanager
def two_nodes(cpus=1, gpus=0):
    """Yield a running cluster. Its nodes work in the folder `home`, and only the second is said to have `gpus`."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        command = [sys.executable, __file__, str(cpus), str(gpus)]
        environment = os.environ | dict.fromkeys(["RAY_TMPDIR", "TMPDIR", "KEYFOLD_CACHE"], home)
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse to claim a GPU that this hides.
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=home, env=environment) as process:
            yield TwoNodes(process, home)


def _run_until_stdin_closes(cpus, gpus):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with statistics and dashboard off, this server asks cloud metadata addresses and reports to Ray's makers.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster(enable_token_auth=False)
    node = {"num_cpus": cpus, "node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "include_log_monitor": False}
    try:
        cluster.add_node(**node, include_dashboard=False, no_monitor=True)
        second = cluster.add_node(**node, num_gpus=gpus)
        print("ready", cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            print("ready", cluster.address, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _run_until_stdin_closes(*map(int, sys.argv[1:]))
