"""The suite's own footing: the stand-ins fit the wheel, and the likely mistakes in a call do not pass."""

import inspect
import sys
import types

import pytest
import torch

from megatron_npu.core.ops import grouped_matmul
from megatron_npu.core.ops.cases import CASES, outputs_and_grads, plain_attention, relative_error
from megatron_npu.core.ops.npu import attention as npu_attention
from megatron_npu.core.ops.npu import matmul as npu_matmul
from megatron_npu.tools.doctor.ops import LOSS
from tests.core.ops.npu import kernels
from tests.core.ops.npu.attention_kernels import NEWER_KERNELS
from tests.core.ops.npu.harness import KERNELS, each_wheel, load, name_in_wheel, stand_in_npu
from tests.core.ops.npu.kernels import LimitError
from tests.models import assert_close

pytestmark = each_wheel


def built_in_derivatives():
    """The ops that have autograd, which we use only inside functions of our own: op name, then its inputs."""
    generator = torch.Generator().manual_seed(0)
    x, cos, sin, rows, probs = (
        torch.rand(shape, generator=generator).requires_grad_()
        for shape in [(3, 2, 2, 4), (3, 1, 1, 4), (3, 1, 1, 4), (6, 4), (3, 2)]
    )
    order = torch.randperm(6, generator=generator).int()
    yield "npu_swiglu", [x]
    yield "npu_rotary_mul", [x, cos, sin]
    yield "npu_moe_token_permute", [rows, torch.randint(3, (6, 2), generator=generator)]
    yield "npu_moe_token_unpermute", [rows, order, probs]


def first_result(function):
    return lambda *inputs: results[0] if isinstance(results := function(*inputs), tuple) else results


def test_each_stand_in_passes_opcheck_and_has_the_right_derivative(wheel):
    with stand_in_npu(wheel) as npu:
        npu.samples = []
        for case in (*CASES, LOSS):
            outputs_and_grads(case.fast(torch.bfloat16), case.inputs("cpu", torch.bfloat16))
        for name, inputs in built_in_derivatives():
            wired = outputs_and_grads(first_result(getattr(torch.ops.npu, name)), inputs)
            for ours, theirs in zip(wired, outputs_and_grads(first_result(KERNELS[name]), inputs), strict=True):
                assert_close(ours, theirs, name)
        samples, npu.samples = npu.samples, None
        # One call for each op and, where there are several, each layout or kind of group.
        samples.reverse()  # so that the first, with values as wide as the queries, is kept
        kinds = {(name, "TND" in map(str, args[4:6]), kw.get("group_type")): (args, kw) for name, args, kw in samples}
        assert {name for name, *_ in kinds} == {*KERNELS, *(() if wheel.startswith("2.7") else NEWER_KERNELS)}
        for (name, *_), (args, kwargs) in kinds.items():
            op = getattr(torch.ops.npu, name_in_wheel(name)).default
            has_rule = "max_sum" not in name
            torch.library.opcheck(op, args, kwargs, test_utils=["test_schema", *["test_faketensor"] * has_rule])


def test_stand_ins_repeat_the_schemas_names_and_defaults(wheel):
    load(wheel)
    for name, kernel in KERNELS.items():
        arguments = getattr(torch.ops.npu, name_in_wheel(name)).default._schema.arguments
        declared = {argument.name: (place, argument) for place, argument in enumerate(arguments)}
        for place, own in enumerate(inspect.signature(kernel).parameters.values()):
            wanted, argument = declared[own.name]
            assert argument.kwarg_only if own.kind is own.KEYWORD_ONLY else place == wanted, f"{name}: {own}"
            assert own.default == (argument.default_value if argument.has_default_value() else own.empty)


def test_the_wheel_has_the_adamw_that_we_call(wheel):
    listed = [entry["func"] if isinstance(entry, dict) else entry for entry in load(wheel).table["supported"]]
    assert any(name.partition("(")[0] == "_fused_adamw_" for name in listed)
    assert "torch_npu" not in sys.modules


def test_a_kernel_without_autograd_refuses_to_be_differentiated(wheel):
    rows, weights = torch.ones(2, 4, requires_grad=True), torch.ones(1, 4, 4)
    with stand_in_npu(wheel), pytest.raises(LimitError, match="no autograd"):
        npu_matmul.AscendGroupedProducts().forward(rows, weights, grouped_matmul.RowGroups([2], rows.device))


def test_a_result_unlike_the_meta_rules_fails(wheel):
    def too_wide(self, dim=-1):
        return kernels.npu_swiglu(self, dim).repeat(1, 2)

    with stand_in_npu(wheel, {"npu_swiglu": too_wide}), pytest.raises(AssertionError, match="Meta rule"):
        torch.ops.npu.npu_swiglu(torch.ones(2, 4))


def copy_of(module, right="", wrong=""):
    """A second module from the same source, with one mistake in it. The real one stays as it is."""
    source, copy = inspect.getsource(module), types.ModuleType(module.__name__)
    assert right in source
    exec(compile(source.replace(right, wrong), module.__file__, "exec"), vars(copy))
    return copy


def case_inputs(name):
    return next(case for case in CASES if case.name == name).inputs("cpu", torch.float32)


def attention_error(right, wrong, masked):
    *inputs, hidden = case_inputs("attention, masked" if masked else "attention, causal")
    op = copy_of(npu_attention, right, wrong).AscendAttention()
    actual = op(*inputs, scale=0.2, mask=hidden if masked else None)
    return relative_error(actual.detach(), plain_attention(*inputs, hidden, 0.2).detach())


def test_a_misspelt_keyword_fails(wheel):
    with stand_in_npu(wheel):
        assert attention_error("keep_prob=", "keep_prob=", masked=False) < 1e-5
        with pytest.raises(RuntimeError, match="keep_probability"):
            attention_error("keep_prob=", "keep_probability=", masked=False)


def test_an_inverted_mask_fails(wheel):
    with stand_in_npu(wheel):
        assert attention_error("", "", masked=True) < 1e-5
        assert attention_error('"atten_mask": mask', '"atten_mask": ~mask', masked=True) > 0.1
        with pytest.raises(LimitError, match="True above the diagonal"):
            attention_error(".triu_(1)", ".tril_()", masked=False)


def test_counts_in_place_of_running_totals_fail(wheel):
    def run(op):
        groups, rows = op.RowGroups([2, 1, 3], torch.device("cpu")), torch.ones(6, 4, dtype=torch.bfloat16)
        yield lambda: npu_matmul.AscendGroupedProducts().forward(rows, rows.new_ones(3, 4, 4), groups)
        yield lambda: npu_matmul.AscendGroupedProducts().add_weight_grad_(torch.ones(3, 4, 4), rows, rows, groups)

    mistaken = copy_of(grouped_matmul, "list(itertools.accumulate(self.counts))", "self.counts")
    with stand_in_npu(wheel):
        for right, wrong in zip(run(copy_of(grouped_matmul)), run(mistaken), strict=True):
            right()
            with pytest.raises(LimitError, match="running totals"):
                wrong()
        packed = copy_of(npu_attention, "list(itertools.accumulate(call))", "call").AscendAttention()
        with pytest.raises(LimitError, match="running totals"):
            packed(*torch.ones(3, 6, 1, 1, 4), scale=1.0, documents=[2, 4])
