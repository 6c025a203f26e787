"""`upstream port` says what replaces Megatron's buffer and optimizer internals, and is silent on all else."""

import re

import pytest

from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron_npu.errors import ConfigError
from megatron_npu.tools import cli
from megatron_npu.tools.upstream import internals
from megatron_npu.tools.upstream.package import own_package
from megatron_npu.tools.upstream.port import plan_port
from tests.launcher import run_on_ranks
from tests.models import tiny_config, tiny_gpt

# A comment gives the advice that its line must get, and the names. No other line may get any.
USES = """
import megatron.core.optimizer as optim
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer  # BUFFERS _ParamAndGradBuffer
from megatron.core.distributed import DistributedDataParallel, param_and_grad_buffer  # BUFFERS param_and_grad_buffer
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer as Sharded, get_megatron_optimizer
from megatron.core.optimizer.grad_scaler import DynamicGradScaler  # BY_HAND DynamicGradScaler
from elsewhere import FP32Optimizer, DistributedOptimizer

def to_host(models, ring):
    for each in models:
        for flat in each.buffers + each.expert_parallel_buffers:  # BUFFERS .buffers, .expert_parallel_buffers
            flat.param_data.storage().resize_(0)  # BUFFERS .param_data
            flat.grad_data.zero_()  # BUFFERS .grad_data
        for tensor in each.buffers():
            tensor.cpu(), each.buckets, ring.buffers, each.weight.main_grad
    return models[0].bucket_groups, getattr(models[0], "buffers", [])  # BUFFERS .bucket_groups, .buffers

def unguarded(optimizer):
    for part in optimizer.chained_optimizers:  # CHAIN .chained_optimizers
        part.shard_fp32_from_float16_groups, part.gbuf_ranges  # STATE .gbuf_ranges, .shard_fp32_from_float16_groups
        part.optimizer.state.values()  # STATE .optimizer.state
        part.get_grad_norm()  # STEP .get_grad_norm

def through_calls(actor, optimizers, config):
    for index, part in enumerate(actor.actor_module):
        part.buffers  # BUFFERS .buffers
        part.remove_forward_pre_hook_handles  # GATHER .remove_forward_pre_hook_handles
        for name, weight in part.named_parameters():
            weight.data = weight.data.cpu()  # REBOUND .data = ...
            weight.data *= 2
            config.data = weight.data.copy_(index)
    for each in parts_of(optimizers):
        if each.optimizer is not None and config.optim.optimizer == "adam":  # STATE .optimizer
            each.optimizer.state  # STATE .optimizer.state

def guarded(optimizer):
    return optimizer.chained_optimizers if isinstance(optimizer, ChainedOptimizer) else [optimizer]

def with_default(optimizer):
    return getattr(optimizer, "chained_optimizers", [optimizer]), isinstance(optimizer, Sharded)

class Worker:
    def start(self, trainer, opt, optimizer_config):
        self.adam = get_megatron_optimizer(optimizer_config, self.model)
        self.adam.state, self.adam.param_groups  # STATE .state
        trainer.optimizer.state, trainer.state, opt.optimizer, optimizer_config.optimizer.lower(), self.buffers
        trainer.get_grad_norm(), DistributedOptimizer(opt), FP32Optimizer
        hasattr(self.weight, "main_param")  # STATE .main_param
        Sharded(opt, optimizer_config)  # BY_HAND DistributedOptimizer(...)
        optim.Float16OptimizerWithFloat16Params  # BY_HAND Float16OptimizerWithFloat16Params

class Mine(Sharded): ...  # BY_HAND a subclass of DistributedOptimizer
"""
HELPER = """
def to_host(opt, model):
    opt.fp32_from_float16_groups  # STATE .fp32_from_float16_groups
    model.buffers  # BUFFERS .buffers
"""
UNRELATED = """
# Not for megatron.
def pack(model, opt, record):
    return model.buffers, record.param_data, record.main_param, opt.optimizer.state, opt.chained_optimizers
"""
OWN = """
import megatron.core

class Flat:
    grad_data: list
    def __init__(self):
        self.param_data = self.gbuf_ranges = None

Flat().param_data, Flat().grad_data, Flat().gbuf_ranges
"""


@pytest.mark.parametrize("program", [USES, HELPER, UNRELATED, OWN], ids=["uses", "helper", "unrelated", "own"])
def test_each_use_that_would_fail_gets_its_advice_and_no_other_does(tmp_path, program):
    (path := tmp_path / "worker.py").write_text(program)
    marks = ((number, re.search(r"  # ([A-Z_]+) (.*)", line)) for number, line in enumerate(program.split("\n"), 1))
    expected = {(getattr(internals, mark[1]), f"{path}:{number}: {mark[2]}") for number, mark in marks if mark}
    assert {(advice, place) for advice, places in plan_port(path).internals.items() for place in places} == expected


def test_the_command_prints_each_advice_once_with_the_lines_as_ported(tmp_path, capsys):
    program = "import mindspeed.megatron_adaptor\nimport megatron\nmodel.buffers\nflat.grad_data\n"
    (tmp_path / "a.py").write_text(program)
    cli.main(["upstream", "port", str(tmp_path)])
    shown = capsys.readouterr().out
    assert "a.py:2: .buffers\n" in shown and "a.py:3: .grad_data\n" in shown
    assert shown.count("offload(model, optimizer)") == 1 and "stream_weights" in shown


def _check_real_objects():
    config = tiny_config(num_moe_experts=4, add_bias_linear=False)
    chunk = DistributedDataParallel(
        config, DistributedDataParallelConfig(use_distributed_optimizer=True), tiny_gpt(config)
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, use_distributed_optimizer=True), [chunk])
    param = next(chunk.parameters())
    names = [*internals.DISTINCT_ATTRIBUTES, *internals.PLAIN_ATTRIBUTES, *internals.OPTIMIZER_ATTRIBUTES]
    names += ["optimizer", "state", "chained_optimizers"]
    objects = (chunk, optimizer, param, *chunk.buckets, *chunk.flat_buffers)
    assert not [name for name in names for each in objects if hasattr(each, name)]
    assert callable(chunk.buffers) and not isinstance(optimizer, ChainedOptimizer)
    # What the advice recommends.
    param.main_grad.view(-1)[0] = 0.5
    assert optimizer.step()[1] == pytest.approx(0.5) and optimizer.param_groups[0]["lr"] == 0.1
    assert "exp_avg" in str(optimizer.sharded_state_dict(chunk.sharded_state_dict()))
    chunk.zero_grad_buffer()
    assert not param.main_grad.any()
    param.data = param.data.clone()
    param.main_grad.fill_(1)
    with pytest.raises(ConfigError, match="new data"):
        optimizer.step()


def test_what_is_reported_is_really_absent():
    run_on_ranks(1, _check_real_objects)
    ours = own_package()
    modules = [ours.module(name) for name in ours.paths if name.startswith(("core.optimizer", "core.distributed"))]
    assert not [name for name in internals.IMPORTS for module in modules if module.find(name)]
