import os
import pickle
import sys
from pathlib import Path

from ranks import assert_merged, environment, free_port
from torch_runs import command, script

TRAIN = """
import pickle, mindspore as ms, oracle, trainprobe
from mindspore import communication, ops
communication.init("mccl")
from mindspore_runs import Setup, X, Y
rank, setup, add = communication.get_rank(), Setup(), ops.AllReduce()
sent = []

def step(x, y):
    loss, gradients = setup.backward(x + rank, y)
    sent.extend(map(oracle.stats, gradients))
    setup.optimizer(reduced := tuple(add(gradient) for gradient in gradients))
    return loss, reduced

setup.train(step)
with open(f"{rank}.pickle", "wb") as file:
    pickle.dump((setup.rows, sent), file)
"""


def test_data_parallel_under_msrun():
    launcher = ["--worker_num=2", "--local_worker_num=2", f"--master_port={free_port()}", "--join=True"]
    monitors = "--monitors=param,grad,optimizer,collective"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = command("run", "--out", "run", monitors, "msrun", *launcher, script(TRAIN), env=environment(PATH=path))
    assert done.returncode == 0, done.stdout[-3000:]
    results = [pickle.loads(Path(f"{rank}.pickle").read_bytes()) for rank in range(2)]
    run = assert_merged("run", [rows for rows, _ in results])
    for rank, (_, sent) in enumerate(results):
        rows = run.stats("comm_in", steps=[1, 2], rank=rank)
        assert rows.checksum.tolist() == [row["checksum"] for row in sent[4:]]
        assert (
            run.stats("comm_out", steps=2, rank=rank).checksum.tolist()
            == run.stats("grad", steps=2, rank=rank).checksum.tolist()
        )
    assert set(run.collectives().ranks) == {"0,1"}
