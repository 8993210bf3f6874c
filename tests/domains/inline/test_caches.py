"""With a compiler cache on either side, the object is the policy's, and a new policy gets a new one."""

import json
import os
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from playout.domains.inline.network import SHIPPED, Network
from tests.domains.inline.helpers import call

pytestmark = pytest.mark.slow


@pytest.fixture(params=["ccache", "sccache"])
def cache(request, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("SCCACHE_SERVER_PORT", str(free.getsockname()[1]))
    for name in ("CCACHE_DIR", "SCCACHE_DIR"):
        monkeypatch.setenv(name, str(Path("cache").absolute()))
    yield request.param
    if request.param == "sccache":
        call("sccache", "--stop-server")


def hits(cache):
    if cache == "sccache":
        stats = json.loads(call(cache, "--show-stats", "--stats-format=json").stdout)["stats"]
        return sum(stats["cache_hits"]["counts"].values())
    return sum(
        map(int, re.findall(r"(?:direct|preprocessed)_cache_hit\t(\d+)", call(cache, "--print-stats").stdout))
    )


@pytest.mark.parametrize("outside", ["launcher", "cache"])
def test_a_cache_stores_the_policys_object_and_misses_for_another_policy(launcher, sources, cache, outside):
    network = Network.load()
    weight, bias = network.layers[-1]
    never = (*network.layers[:-1], (weight, bias + np.array([1000, 0], bias.dtype)))
    Path("never").write_bytes(Network(network.features, network.quantiles, never, network.prior).to_bytes())
    shutil.copy(SHIPPED, "policy")

    def made(*prefix, policy):
        Path("a.o").unlink(missing_ok=True)
        line = [*prefix, "clang++-22", "-Oz", "-c", sources[0], "-o", "a.o"]
        done = call(*line, env=os.environ | {"PLAYOUT_POLICY": str(Path(policy).absolute())})
        assert (done.returncode, done.stderr) == (0, "")
        return Path("a.o").read_bytes()

    both = [launcher, cache] if outside == "launcher" else [cache, launcher]
    good, poor = made(launcher, policy="policy"), made(launcher, policy="never")
    assert [made(*both, policy="policy") for _ in range(2)] == [good, good]
    assert hits(cache) == 1
    assert made(*both, policy="never") == poor != good
    shutil.copy("never", "policy")
    assert made(*both, policy="policy") == poor
