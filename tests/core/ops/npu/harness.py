"""Runs the NPU side of the ops on a CPU: torch_npu's schemas and Meta rules, over kernels of our own.

    @each_wheel
    def test_something(wheel):
        with stand_in_npu(wheel) as npu:
            ...
        assert npu.calls["npu_rms_norm"] == 2 and not npu.fallbacks

It works alike inside a function that `run_on_ranks` calls.
"""

import collections
import contextlib
import dataclasses
import functools
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.core.ops import npu
from tests.core.ops.npu import attention_kernels, kernels, sparse_kernels
from tests.core.ops.npu.wheel import FOLDER_VARIABLE, VERSIONS, Wheel, folder_of, is_present

KERNELS = {**kernels.KERNELS, **attention_kernels.KERNELS}
DERIVATIVES = {**kernels.DERIVATIVES, **attention_kernels.DERIVATIVES}
_loaded = []


def needs(version):
    if torch.distributed.is_backend_available("hccl"):
        return pytest.mark.skip(reason="the real torch_npu is loaded; run the device tests with -m device")
    fetch = f"pip install --no-deps --target {folder_of(version)} torch-npu=={version}"
    reason = f"torch-npu {version} is not unpacked; run `{fetch}`, or set {FOLDER_VARIABLE}"
    return pytest.mark.skipif(not is_present(version), reason=reason)


needs_wheel = needs(VERSIONS[0])
# In module scope, so that pytest runs all of a file's tests on one version before it loads the next.
each_wheel = pytest.mark.parametrize("wheel", [pytest.param(v, marks=needs(v)) for v in VERSIONS], scope="module")


def load(version):
    if _loaded and _loaded[0].version != version:
        _loaded.pop().unload()
    if not _loaded:
        _loaded.append(Wheel(version))
    return _loaded[0]


@dataclasses.dataclass
class Record:
    calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # by op name
    samples: list | None = None  # set it to a list to collect (name, args, kwargs) of each call
    _earlier_fallbacks: collections.Counter = dataclasses.field(default_factory=npu.fallbacks)

    @property
    def fallbacks(self):
        return npu.fallbacks() - self._earlier_fallbacks


def name_in_wheel(name):
    """2.7.1 has the ops of the loss without the prefix."""
    return name if hasattr(torch.ops.npu, name) else name.removeprefix("npu_")


def _op(name):
    return getattr(torch.ops.npu, name_in_wheel(name)).default


def _outline(results):
    return [(tuple(x.shape), x.dtype) for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def _is_beyond_the_rule(name, args):
    """In 2.7.1 attention takes narrow values, but its Meta rule makes the output as wide as the query. Sparse
    attention gives its statistics there, but its rule says that those cannot be compiled."""
    is_old = _loaded[0].version.startswith("2.7")
    if name == "npu_sparse_flash_attention":
        return is_old
    return is_old and name == "npu_fusion_attention" and args[2].shape[-1] < args[1].shape[-1]


def _checked(name, kernel, record):
    """Counts each call, and holds its results against the wheel's Meta rule."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name_in_wheel(name)}", "Meta")

    def run(*args, **kwargs):
        record.calls[name] += 1
        if record.samples is not None:
            record.samples.append((name, *tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))))
        results = kernel(*args, **kwargs)
        if has_rule and not _is_beyond_the_rule(name, args):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = _outline(_op(name)(*args, **kwargs))
            assert _outline(results) == expected, f"{name} gives {_outline(results)}, and its Meta rule {expected}"
        return results

    return run


def _without_derivative(name, *args, **kwargs):
    """Left alone, torch would differentiate the stand-in, and hide that the real kernel has no derivative."""
    wanted = any(isinstance(x, torch.Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))
    kernels.require(not (wanted and torch.is_grad_enabled()), f"{name} has no autograd, so no input that wants it")
    with torch._C._AutoDispatchBelowAutograd():
        return _op(name)(*args, **kwargs)


class _AscendAdamW(TorchFunctionMode):
    """torch_npu puts its AdamW under torch's own name, so that is where the stand-in has to step in."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._fused_adamw_:
            self.record.calls["_fused_adamw_"] += 1
            function = kernels.fused_adamw_
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def stand_in_kernels(record, version=VERSIONS[0], more_kernels=None):
    """`torch.ops.npu` runs the stand-ins on CPU tensors.

    `more_kernels` maps further op names to CPU kernels, which get no autograd. A kernel repeats its schema's
    defaults, as arguments equal to those are not passed.
    """
    load(version)
    library = torch.library.Library("npu", "IMPL")
    try:
        newer = {} if version.startswith("2.7") else attention_kernels.NEWER_KERNELS
        for name, kernel in {**KERNELS, **sparse_kernels.KERNELS, **newer, **(more_kernels or {})}.items():
            library.impl(name_in_wheel(name), _checked(name, kernel, record), "CPU")
            if name in DERIVATIVES:
                keep, backward = DERIVATIVES[name]
                torch.library.register_autograd(f"npu::{name}", backward, setup_context=keep, lib=library)
            else:
                library.impl(name_in_wheel(name), functools.partial(_without_derivative, name), "Autograd")
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def stand_in_npu(version=VERSIONS[0], more_kernels=None):
    """The CPU counts as an NPU, so what is built inside gets the stand-ins as its kernels. Yields a `Record`."""
    with stand_in_kernels(record := Record(), version, more_kernels), npu.cpu_as_npu(), _AscendAdamW(record):
        yield record
