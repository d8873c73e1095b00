"""Real gloo processes on the loopback interface, started once and shared between tests."""

import atexit
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _serve(rank, size, store, pipe, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", init_method=f"file://{store}", **options)
    while job := pipe.recv():
        module, name, args, kwargs = job
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="gradtx")
                pipe.send((True, getattr(function, "__wrapped__", function)(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    def __init__(self, size, timeout=120):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self.pipes, self.processes, store = [], [], f"{self.folder.name}/store"
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, store, theirs, timeout))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def start(self, function, *args, **kwargs):
        module = sys.modules[function.__module__].__spec__.name
        for pipe in self.pipes:
            pipe.send((module, function.__name__, args, kwargs))

    def results(self, patience=600):
        found, waiting = {}, set(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, patience)
            assert ready, "the ranks did not answer"
            for pipe in ready:
                worked, found[pipe] = pipe.recv()
                assert worked, f"rank {self.pipes.index(pipe)}:\n{found[pipe]}"
                waiting.remove(pipe)
        return [found[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_pools = {}


def run(size, function, *args, **kwargs):
    """Call a module's function on each of `size` ranks, and return their results."""
    pool = _pools.pop(size, None) or Pool(size)
    try:
        pool.start(function, *args, **kwargs)
        results = pool.results()
    except BaseException:
        pool.close()  # Its ranks may be out of step.
        raise
    _pools[size] = pool
    return results


def on_ranks(*sizes):
    """Run a test's body on every rank of worlds of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            for size in sizes:
                run(size, body, **kwargs)

        return test

    return decorate


@functools.cache
def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def mine(*values):
    """This rank's one of these."""
    return values[dist.get_rank()]


def only_me():
    """The mesh of a rank that trains a model of its own."""
    return mesh_of(others=dist.get_world_size(), me=1)["me"]
