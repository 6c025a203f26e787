"""Under torchrun: calls the function that a test has pickled into FOLDER/call, and writes FOLDER/RANK."""

import pickle
import sys
from pathlib import Path

import torch.distributed as dist

from megatron_npu.training.initialize import initialize_distributed

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    initialize_distributed(timeout_minutes=3)
    function, args = pickle.loads((folder / "call").read_bytes())
    (folder / str(dist.get_rank())).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()
