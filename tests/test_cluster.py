"""Ray clusters that are busy, shrink, or are of another version. Each runs in a process of its own, on loopback."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

_SCRIPT = """
import os, time
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
import pytest, ray, sdrt
from ray.cluster_utils import Cluster
from sdrt import cluster
from sdrt.batch.on_ray import shared_out
from sdrt.batch.tasks import Task

nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"})
node = nodes.add_node(num_cpus=2, num_gpus=2, node_ip_address="127.0.0.1")
tasks = [Task(str(i), "", "a.png", i, {"steps": 1}, {}, "", [], False) for i in range(4)]
load = lambda threads: sdrt.load(MODEL, "cpu")

class Card(cluster.Actor):
    def visible(self):
        return os.environ["GGML_VK_VISIBLE_DEVICES"]

with cluster.joined(nodes.address, None, True) as joined:
    actors = [joined.start(Card, share) for share in joined.shares]
    ray.get([actor.settle.remote() for actor in actors])
    assert sorted(ray.get([actor.visible.remote() for actor in actors])) == ["0", "1"]
    other = ray.remote(Card).options(num_cpus=1, name="other", lifetime="detached").remote()
    ray.get(other.settle.remote())
    while ray.available_resources().get("CPU") != 1:
        time.sleep(0.1)

with pytest.MonkeyPatch.context() as patch, pytest.raises(sdrt.SdrtError, match="(?s)cannot join.*Version mismatch"):
    patch.setattr(ray, "__version__", "2.0.0")
    with cluster.joined(nodes.address, None, False):
        pass

with cluster.joined(nodes.address, None, False) as joined:
    assert joined.shares == [cluster.Share(0, 1)]
    results = shared_out(joined, load, tasks)
    assert next(results)[1].content.startswith(b"\\x89PNG")
    cluster.PLACING_SECONDS = 3
    nodes.remove_node(node)
    with pytest.raises(sdrt.SdrtError, match="no room for a worker"):
        list(results)
nodes.shutdown()
"""


def test_cards_other_work_another_version_and_a_lost_node(tiny_ddpm):
    command = [sys.executable, "-c", f"MODEL = {str(tiny_ddpm)!r}{_SCRIPT}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
