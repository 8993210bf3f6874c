"""Ranks, started as torchrun starts them, except that their store listens on loopback only."""

import os
import socket
from contextlib import contextmanager

import torch

from tests.forked import Forked


@contextmanager
def launched(*arguments, count=2, second=(), **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], os.dup(listener.fileno())
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=descriptor, use_libuv=False
    )
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "WORLD_SIZE": count,
        "CUDA_VISIBLE_DEVICES": "",
    }
    env |= {
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "GLOO_SOCKET_IFNAME": "lo",
        "USE_LIBUV": 0,
    }
    ranks = [Forked(*arguments, *second[: 2 * rank], **options, **env, RANK=rank) for rank in range(count)]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.process.kill()


def run(*arguments, status=0, **options):
    with launched(*arguments, **options) as ranks:
        return [rank.wait(status) for rank in ranks]
