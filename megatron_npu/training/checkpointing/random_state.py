"""Each rank's random streams, as a checkpoint holds them."""

import random
from typing import Any

import numpy as np
import torch

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ShardedObject
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.rng import get_cuda_rng_tracker


def sharded_random_state() -> ShardedObject:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "host": torch.get_rng_state(),
        "device": device.default_generator().get_state(),
        "streams": get_cuda_rng_tracker().get_states(),
    }
    world = collectives.world()
    return ShardedObject("rng_state", state, (world.size,), (world.rank,))


def restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["host"])
    device.default_generator().set_state(state["device"])
    get_cuda_rng_tracker().set_states(state["streams"])
