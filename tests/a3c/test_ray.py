"""Real Ray nodes on the loopback interface. Each script has a process group of its own, which ends with the test."""

import importlib.util
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.a3c.helpers import script, wait_until_ended

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not importlib.util.find_spec("ray"), reason="Needs Linux and Ray.")


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # A socket's path must be short.
        yield {"RAY_TMPDIR": folder, "HOME": folder, "RAY_ADDRESS": None, "RAY_USAGE_STATS_ENABLED": "0"}


LOCAL = """
import signal
import numpy as np, ray
from sb3_extra import A3C
from tests.a3c.helpers import Watch
from tests.envs import RandomEnv

caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append(model.num_timesteps))

def until(watch):
    if watch.num_timesteps == 60:
        weights.append(model.policy.parameters_to_vector())
        print(*{node["NodeManagerAddress"] for node in ray.nodes()})
    return caught and watch.num_timesteps > caught[0] + 100

settings = dict(n_workers=1, n_steps=20, learning_rate=1e-3, seed=0)
weights = [A3C("MlpPolicy", RandomEnv, **settings).learn(60).policy.parameters_to_vector()]
model = A3C("MlpPolicy", RandomEnv, backend="ray", max_restarts=0, **settings)
model.learn(10**9, Watch(until))
print(np.allclose(*weights, atol=1e-6), ray.is_initialized())
input()
"""


def test_a_local_ray_gives_the_same_updates_outlives_sigterm_and_is_shut_down(tmp_path, environment):
    with script(tmp_path / "train.py", LOCAL, **environment) as process:
        assert process.stdout.readline() == "127.0.0.1\n"
        started = psutil.Process(process.pid).children(recursive=True)
        assert "raylet" in [child.name() for child in started]
        assert not any(part.endswith("dashboard.py") for child in started for part in child.cmdline())
        masks = [re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{child.pid}/status").read_text())[1] for child in started]
        assert not any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "True False\n"
        wait_until_ended([child.pid for child in started])
        assert process.poll() is None


CLUSTER = """
import inspect, traceback
import gymnasium as gym, ray
from ray.cluster_utils import Cluster
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from sb3_extra import A3C
from sb3_extra.a3c.ray_transport import loopback_only
from tests.a3c.helpers import Tagged, Watch, fail

class Located(Tagged):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"node": ray.get_runtime_context().get_node_id()}

def until(watch):
    for info in watch.locals["infos"]:
        nodes[info["pid"]] = info["node"]
    if len(nodes) == 2 and cluster.worker_nodes:
        print("nodes", len(set(nodes.values())))
        cluster.remove_node(second, allow_graceful=False)
    return len(nodes) == 3

with loopback_only():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(**dict.fromkeys({"enable_token_auth"} & set(inspect.signature(Cluster).parameters), False))
    head = cluster.add_node(num_cpus=2, include_dashboard=False, node_ip_address="127.0.0.1", _system_config=quick)
    second = cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
    nodes, env = {}, VecNormalize(make_vec_env(Located, 2))
    model = A3C("MlpPolicy", env, backend="ray", ray_address=cluster.address)
    model.learn(10**9, Watch(until))
    print("replaced on the head", list(nodes.values())[-1] == head.node_id)
    print("merged", 0 < env.obs_rms.count - model.num_timesteps < 100, "joined", ray.is_initialized())

    ray.init(cluster.address, logging_level="WARNING")
    try:
        A3C("MlpPolicy", Tagged(mishap=fail), n_workers=1, backend="ray").learn(100)
    except KeyError:
        print("traceback", "in fail" in traceback.format_exc(), "joined", ray.is_initialized())
    ray.shutdown()
    cluster.shutdown()
"""


@pytest.mark.slow
def test_a_two_node_cluster_loses_a_node(tmp_path, environment):
    with script(tmp_path / "train.py", CLUSTER, **environment) as process:
        lines = process.stdout.read().splitlines()
    expected = ["nodes 2", "replaced on the head True", "merged True joined False", "traceback True joined True"]
    assert [line for line in lines if line in expected] == expected, lines
