import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from support import TINY_SETTINGS

PROGRAM = """
import json, os, sys, torch, kerbsight
from kerbsight.training.trainer import Trainer

data, directory, settings = sys.argv[1:]
fit = Trainer.fit

def fit_and_record(self, *arguments):
    fit(self, *arguments)
    record = {"steps": self.completed_steps, "losses": self.losses, "head": self.detector.heads[0].weight}
    torch.save(record, f"{directory}/rank{os.environ['RANK']}.pt")

Trainer.fit = fit_and_record
options = {"epochs": 2, "time": "1h", "device": "cpu", "settings": json.loads(settings)}
kerbsight.train(data, out=f"{directory}/run", **options)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_keep_equal_weights_on_different_batches(synthetic_dataset, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [
        sys.executable,
        "-m",
        *torchrun,
        tmp_path / "program.py",
        synthetic_dataset,
        tmp_path,
        json.dumps(TINY_SETTINGS),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    rank_0, rank_1 = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert rank_0["steps"] == rank_1["steps"] == 2 * 24 / (2 * TINY_SETTINGS["train.batch"])
    assert rank_0["losses"] != rank_1["losses"]
    assert torch.equal(rank_0["head"], rank_1["head"])
    assert (tmp_path / "run/model.onnx").exists()
