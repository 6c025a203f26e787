import re
import sys

import numpy as np
import pytest

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset
from tests.training.commands import free_port, launch, logged_steps


@pytest.mark.long
def test_the_example_learns_more_than_token_frequencies_and_resumes(tmp_path):
    # A short run at a small size; the script's own settings go much further.
    flags = ["--train-iters", "200", "--seq-length", "64", "--exit-interval", "180"]
    command = ["bash", "examples/pretrain_moe_npu.sh", *flags]
    environment = {"PYTHON": sys.executable, "OUTPUT_DIR": str(tmp_path), "MASTER_PORT": str(free_port())}
    status, first = launch(command, 300, **environment)
    assert status == 0, first
    assert re.search("EP=2.*\n(.*\n)*.*--moe-alltoall-overlap-comm", first)
    assert re.search(r"kernels: +embedding: torch\n(.*\n)+? +no other kernel here for --use-flash-attn", first)

    status, second = launch(command, 300, **environment)
    assert status == 0, second
    assert list(logged_steps(second)) == [200]
    assert "| spike: the loss" not in first + second  # on some CPUs, batches this small have one large gradient

    (index,) = tmp_path.glob("data/*.idx")
    corpus = IndexedDataset(str(index.with_suffix("")))
    counts = np.bincount(np.concatenate([corpus[i] for i in range(len(corpus))]))
    shares = counts[counts > 0] / counts.sum()
    loss = float(re.search(r"on validation set \| lm loss value: (\S+)", second)[1])
    assert loss < -(shares * np.log(shares)).sum() - 0.5
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("loss.png", "expert-load.png"))
