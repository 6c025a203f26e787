"""Under torchrun: trains the launches in FOLDER/launches.json on the simulated NPU, and writes FOLDER/RANK.json."""

import importlib
import json
import sys
from pathlib import Path

import torch.distributed as dist

from megatron_npu.training.initialize import initialize_distributed
from tests.ascend.harness import Record, stand_in_kernels
from tests.device.test_simulated import train_here

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with stand_in_kernels(Record()):
        simulated = importlib.import_module("torch_npu").simulated  # the one beside this file
        initialize_distributed(timeout_minutes=3)
        logs = train_here(json.loads((folder / "launches.json").read_text()))
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps({"logs": logs, "ops": sorted(simulated.ops_run())}))
    dist.barrier()
    dist.destroy_process_group()
