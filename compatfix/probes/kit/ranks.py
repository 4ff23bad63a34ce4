"""Two ranks over gloo on the loopback interface."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def on_two_ranks(action: Callable[[], T], time_limit: float = 150) -> T:
    """Run the action in two forked processes, and give rank 0's result. This process must not have used accelerate."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    ranks = [context.Process(target=_rank, args=(rank, port, action, pipes[rank][1])) for rank in range(2)]
    for rank, (_, sending) in zip(ranks, pipes):
        rank.start()
        sending.close()
    results, waiting = {}, [receiving for receiving, _ in pipes]
    try:
        while waiting:
            ready: Any = wait(waiting, time_limit)
            if not ready:
                raise TimeoutError("the ranks did not finish")
            failed, results[ready[0]] = ready[0].recv()
            if failed:
                raise RuntimeError(results[ready[0]])
            waiting.remove(ready[0])
        return results[pipes[0][0]]  # type: ignore[no-any-return]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _rank(rank: int, port: int, action: Callable[[], Any], answer: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        answer.send((False, action()))
    except BaseException as error:
        answer.send((True, f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
    multiprocessing.get_context("fork").Event().wait()  # leaving first would break the other rank's connection


def from_both(value: Any) -> list[Any]:
    """Each rank's value."""
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def drift(model: Any) -> float:
    """The largest difference between the ranks' weights."""
    first, second = from_both(torch.cat([weight.detach().flatten() for weight in model.parameters()]))
    return float((first - second).abs().max())


def as_if_on_gpus(**fsdp: str) -> None:
    """Make accelerate use FSDP in this rank. It enters FSDP only from a state that is labelled multi-GPU."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu"))
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_SYNC_MODULE_STATES="false", **fsdp)
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
