import pickle

import pytest
import torch
import torch.distributed as dist

from playout import InputError, PlayoutError
from playout.core import backend
from playout.core.backend import Backend
from playout.parallel.ranks import Ranks

TWO = Ranks(0, 2, lambda value: [value, value])


@pytest.fixture
def gpu(monkeypatch):
    """Only what is asked of torch before any work is done."""
    monkeypatch.setattr(backend, "pick_device", lambda name: torch.device("cpu" if name == "cpu" else "cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)


def test_auto_is_bfloat16_on_a_gpu_and_float32_on_a_cpu(gpu):
    assert Backend.of("auto", "auto").dtype == Backend.of("cpu", "bfloat16").dtype == torch.bfloat16
    assert Backend.of("cpu", "auto").dtype == Backend.of("auto", "float32").dtype == torch.float32


def test_more_ranks_than_gpus_are_refused(gpu, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert Backend.of("cpu", ranks=TWO).ranks.count == 2
    with pytest.raises(InputError, match=r"2 ranks .* with 1 GPU, .* --nproc-per-node 1"):
        Backend.of("auto", ranks=TWO)


def test_nccls_own_error_is_shown(monkeypatch):
    def fail(tensor):
        raise dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected")

    monkeypatch.setattr(dist, "all_reduce", fail)
    with pytest.raises(PlayoutError, match="Duplicate GPU detected"):
        Backend(ranks=TWO).average_gradients([torch.nn.Parameter(torch.ones(1))])


def test_a_clusters_worker_picks_its_own_device_precision_and_threads():
    submitter = Backend(torch.device("cuda:3"), torch.bfloat16, 64, TWO, True, ("cuda:3", "auto"))
    make, arguments = submitter._reduce_for_cluster()
    assert make(*arguments) == Backend.of("auto", "auto", torch.get_num_threads())
    local = pickle.loads(pickle.dumps(submitter))
    assert (local.device, local.threads, local.ranks.count, local.shard) == (submitter.device, 64, 1, False)
