"""Counts that hold on any device: host syncs, bytes on the wire, allocations and what is kept for backward."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu.core.ops.counting import counted


class Activity(TorchDispatchMode):
    def __init__(self, syncs):
        super().__init__()
        self.syncs, self.sent, self.allocations, self.order = syncs, [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name == "alltoall_base_":
            self.sent.append(args[1])
        self.order.append(name)
        result = function(*args, **(kwargs or {}))
        known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        storages = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.allocations += [storage.nbytes() for storage in storages if storage.data_ptr() not in known]
        return result


@contextlib.contextmanager
def watching():
    with counted() as counts, Activity(counts.syncs) as activity:
        yield activity


@contextlib.contextmanager
def kept_for_backward(module):
    """Fills a dict with the bytes of each storage that autograd keeps, parameters aside."""
    weights, kept = {param.untyped_storage().data_ptr() for param in module.parameters()}, {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield kept
