"""The peak of tensor bytes, and the bytes sent, in one step of a real run."""

import collections
import gc
import re
import weakref

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu.core.runtime import communicators, watchdog
from megatron_npu.training import gpt
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron

_GROUPS = {"dp-cp": "dp", "tp-cp": "tp", "etp-ep": "ep"}
# The argument that holds the whole tensor, and how often the others' share of it is sent.
_COLLECTIVES = {"allreduce_": (0, 2), "_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1)}


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.now, self.peak, self.sent = {}, 0, 0, collections.Counter()
        self.used = set()

    def _freed(self, key):
        self.now -= self.storages.pop(key)[0]

    def _count_transfer(self, name, args):
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        self.used.add(group.group_desc)
        # Several kinds of group share a process group, and only the transfer's description tells them apart.
        named = re.search(r"in the (\S+) group", watchdog.waiting_for() or "")
        ranks, kind = group.size(), named and _GROUPS.get(named[1], named[1])
        if name == "send":
            self.sent["pp"] += args[0][0].nbytes
        elif name == "alltoall_base_":
            self.sent[kind] += args[1].nbytes * (1 - args[4][group.rank()] / max(len(args[1]), 1))
        elif name in _COLLECTIVES:
            position, times = _COLLECTIVES[name]
            self.sent[kind] += times * tree_leaves(args[position])[0].nbytes * (ranks - 1) / ranks

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self._count_transfer(function.overloadpacket.__name__, args)
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self.storages:
                    self.storages[key] = storage.nbytes(), weakref.ref(storage, lambda _, key=key: self._freed(key))
                    self.now += storage.nbytes()
        self.peak = max(self.peak, self.now)
        return result


def measure_step(flags):
    """Bytes held before the step, the most held during it, those sent by group, and the communicators used."""
    communicators.opened().clear()  # one from an earlier test may have the name of another kind of group
    args = initialize_megatron(argv=flags.split())
    with Meter() as meter:
        run = MegatronEngine(args, gpt.datasets_provider, gpt.model_provider, gpt.forward_step)
        gc.collect()
        held = meter.peak = meter.now
        meter.sent.clear()
        run.train_step()
    return held, meter.peak, dict(meter.sent), meter.used
