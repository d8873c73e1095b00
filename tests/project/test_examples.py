"""The example programs, run as a user runs them."""

import re
import socket

import pytest
import torch

from examples.train_lm import read_text
from tests.checks import assert_close, assert_same_bits, python
from tests.ranks.pool import LOOPBACK

LM = "examples/train_lm.py"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def torchrun(ranks, *args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return python(*launcher, *args, GLOO_SOCKET_IFNAME=LOOPBACK, **ON_CPU)


@pytest.mark.sweep
def test_the_demo_learns_reports_and_resumes_on_any_number_of_ranks(tmp_path):
    def train(steps, name, *more, run=lambda *args: python(*args, **ON_CPU), batch=4):
        common = ["--inject-overflow", 22, "--steps", steps, "--batch", batch]
        output = run(LM, *common, "--save", tmp_path / name, *more)
        return output, torch.load(tmp_path / name, weights_only=True)

    output, whole = train(24, "whole")
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) at last", output).groups())
    assert last < first - 1
    assert "Step 22 was skipped" in output and "blocks.0.qkv.weight (1 inf)" in output
    train(20, "half")
    assert_same_bits(train(24, "resumed", "--resume", tmp_path / "half")[1], whole)
    output, split = train(
        24, "split", "--resume", tmp_path / "half", run=lambda *a: torchrun(2, *a), batch=2
    )
    assert "It came from rank 1" in output
    # A key's bias has no true gradient, and Adam magnifies the rounding noise that it gets.
    names = [name for name in whole["params"] if not name.endswith("qkv.bias")]
    assert_close(*([run["params"][name] for name in names] for run in (split, whole)), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["muon", "normuon", "soap"])
def test_the_demo_learns_with_other_optimizers(optimizer):
    options = "--optimizer", optimizer, "--steps", 30, "--batch", 4
    output = python(LM, *options, GRADTX_BACKEND="torch", **ON_CPU)
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) at last", output).groups())
    assert last < first - 1


@pytest.mark.sweep
def test_fsdp_with_tensor_parallelism():
    losses = re.findall(r"Loss (\d+\.\d+)", torchrun(4, "examples/fsdp_tensor_parallel.py"))
    assert float(losses[-1]) < float(losses[0]) / 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes((f"déjà vu{newline}" * 20).encode(encoding))
    assert read_text(tmp_path / "text") == "déjà vu\n" * 20


@pytest.mark.parametrize("content", [b"short", "déjà vu".encode("cp1252") * 20, b"a\0" * 99])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="UTF-8"):
        read_text(tmp_path / "text")
