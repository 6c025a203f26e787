"""Each optimizer follows its formula, written out in float64, for 100 steps."""

import copy
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from megatron_npu.core.optimizer import AdamW, ChainedOptimizer, FusedEmaAdamW, FusedTorchAdamW
from megatron_npu.errors import ConfigError
from tests.core.optimizer.helpers import DISTRIBUTED, EMA, bare
from tests.counting import watching
from tests.launcher import run_on_ranks
from tests.models import assert_close

SHAPES = [(13, 11), (7,), (3, 5, 9)]
LR, DECAY, BETAS, EPS, EMA_DECAY, MOMENTUM, CLIP = 0.01, 0.1, (0.8, 0.95), 1e-3, 0.9, 0.7, 17.0
CLASSES = [AdamW, FusedTorchAdamW, FusedEmaAdamW]


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


class Formula:
    def __init__(self, value, decay=DECAY):
        self.p = self.s = value.double()
        self.m = self.v = self.top = self.t = 0
        self.decay = decay

    def sgd(self, g):
        self.m = MOMENTUM * self.m + g + self.decay * self.p
        self.p = self.p - LR * self.m

    def adam(self, g, amsgrad=False, maximize=False, use_num_updates=True, bias_correction=True, adam_w_mode=True):
        g = (-g if maximize else g) + (0 if adam_w_mode else self.decay * self.p)
        self.t += 1
        self.m, self.v = BETAS[0] * self.m + (1 - BETAS[0]) * g, BETAS[1] * self.v + (1 - BETAS[1]) * g * g
        self.top = self.v.clamp(min=self.top) if amsgrad else self.v
        first, second = (1 - beta**self.t if bias_correction else 1 for beta in BETAS)
        self.p = self.p - LR * (self.m / first / ((self.top / second).sqrt() + EPS) + adam_w_mode * self.decay * self.p)
        d = min(EMA_DECAY, (1 + self.t) / (10 + self.t)) if use_num_updates else EMA_DECAY
        self.s = d * self.s + (1 - d) * self.p


def step_with(optimizer, params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.main_grad.copy_(optimizer.scale_loss(grad))
    return optimizer.step()


def state_of(optimizer):
    return [tensors for _, tensors in sorted(optimizer.state_dict()["state"].items())]


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, {"optimizer_selection": "fused_torch_adamw"}),
        (torch.float32, {**EMA, **DISTRIBUTED, "swap_optimizer": True}),
        (torch.float32, {"optimizer": "sgd"}),
        (torch.bfloat16, {"bf16": True, "loss_scale": 100.0, **EMA}),
        (torch.bfloat16, {"bf16": True, "reuse_fp32_param": True, "optimizer": "sgd"}),
        (torch.float16, {"fp16": True, "loss_scale_window": 30, **DISTRIBUTED, "swap_optimizer": True}),
    ],
    ids=str,
)
def test_the_flat_optimizer(dtype, settings):
    values = [value.to(dtype) for value in random_tensors(1000)]
    adam = {"adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "adam_eps": EPS, "ema_decay": EMA_DECAY}
    params, optimizer = bare(
        values, lr=LR, weight_decay=DECAY, clip_grad=CLIP, sgd_momentum=MOMENTUM, **adam, **settings
    )
    formulas, clipped = [Formula(value, DECAY * (value.dim() > 1)) for value in values], 0
    for step in range(100):
        grads = random_tensors(step)
        norm = math.sqrt(sum(grad.double().square().sum() for grad in grads))
        assert step_with(optimizer, params, grads) == (True, pytest.approx(norm, rel=1e-6), None)
        clipped += norm > CLIP
        for formula, grad in zip(formulas, grads, strict=True):
            getattr(formula, settings.get("optimizer", "adam"))(grad.double() * min(1, CLIP / (norm + 1e-6)))
    assert 10 < clipped < 90
    for param, formula, tensors in zip(params, formulas, state_of(optimizer), strict=True):
        expected = {"fp32_param": formula.p, "exp_avg_sq": formula.v, "ema_params": formula.s}
        for name, tensor in tensors.items():
            assert_close(tensor, expected.get(name, formula.m), name)
        assert torch.equal(param, tensors["fp32_param"].to(dtype))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *((cls, {}) for cls in CLASSES),
        *((cls, {"amsgrad": True, "maximize": True}) for cls in CLASSES[:2]),
        (FusedEmaAdamW, {"use_num_updates": False, "bias_correction": False, "adam_w_mode": False}),
    ],
)
def test_the_stand_alone_classes_across_a_resume(cls, options):
    def build():
        ema = {"ema_decay": EMA_DECAY} if cls is FusedEmaAdamW else {}
        return cls([*params, idle], lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY, **ema, **options)

    params, idle = random_tensors(1000), torch.ones(3)
    params[0] = params[0].t().contiguous().t()
    formulas, optimizer = [Formula(param) for param in params], build()
    for step in range(100):
        for param, formula, grad in zip(params, formulas, random_tensors(step), strict=True):
            param.grad = grad
            formula.adam(grad.double(), **options)
        optimizer.step()
        if step == 90:
            stored, optimizer = copy.deepcopy(optimizer.state_dict()), build()
            optimizer.load_state_dict(stored)
    assert idle.tolist() == [1, 1, 1] and idle not in optimizer.state
    assert (optimizer.state[params[0]] if cls is FusedTorchAdamW else optimizer.param_groups[0])["step"] == 100
    if cls is FusedEmaAdamW:
        optimizer.store(optimizer.param_groups)
        optimizer.copy_to()
        for param, formula in zip(params, formulas, strict=True):
            assert_close(param, formula.s, "the average")
        optimizer.restore(optimizer.param_groups)
    for param, formula in zip(params, formulas, strict=True):
        assert_close(param, formula.p, "the parameter")


def test_torchs_state_carries_over_with_a_count_for_each_parameter():
    ours, theirs = random_tensors(1000), random_tensors(1000)
    optimizers = FusedTorchAdamW(ours), torch.optim.AdamW(theirs)
    for step in range(6):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            for index, (param, grad) in enumerate(zip(params, random_tensors(step), strict=True)):
                param.grad = grad if step >= 2 * index else None
            optimizer.step()
        if step == 2:
            optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    torch.testing.assert_close(ours, theirs)


def check_dtensors():
    mesh = init_device_mesh("cpu", (2,))
    for cls in CLASSES:
        plain = [*random_tensors(1000), torch.ones(1, 4)]  # the last leaves one rank an empty shard
        layouts = [Shard(0), Replicate(), None, Shard(0)]
        spread = [
            distribute_tensor(value.clone(), mesh, [layout]) if layout else value.clone()
            for value, layout in zip(plain, layouts, strict=True)
        ]
        optimizers = cls(plain, lr=0.1, eps=1.0), cls(spread, lr=0.1, eps=1.0)
        for step in range(3):
            grads = [*random_tensors(step), torch.ones(1, 4)]
            for whole, part, layout, grad in zip(plain, spread, layouts, grads, strict=True):
                whole.grad, part.grad = grad, DTensor.from_local(grad / 2, mesh, [Partial()]) if layout else grad
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close([p.full_tensor() if isinstance(p, DTensor) else p for p in spread], plain)
        assert optimizers[1].state[spread[0]]["exp_avg"].placements == (Shard(0),)


def test_dtensors_mix_with_plain_tensors():
    run_on_ranks(2, check_dtensors)


@pytest.mark.parametrize("cls", CLASSES)
def test_bad_arguments_are_refused(cls):
    param = torch.ones(2)
    for name, value in {"lr": -1, "eps": math.nan, "weight_decay": -1, "betas": (0.9, 1.0)}.items():
        with pytest.raises(ValueError, match=name):
            cls([param], **{name: value})
    param.grad = torch.ones(2).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        cls([param]).step()


def test_the_loss_scale_follows_overflows_and_they_change_nothing_else():
    scaling = {"initial_loss_scale": 8, "min_loss_scale": 2, "loss_scale_window": 2, "hysteresis": 2}
    (param,), optimizer = bare([torch.ones(3).half()], fp16=True, **scaling, **EMA)
    scales = []
    for event in "x.xxx..xx":
        before = copy.deepcopy(optimizer.state_dict())
        outcome = step_with(optimizer, [param], [torch.tensor([3, 4, math.inf if event == "x" else 0])])
        assert outcome == ((False, None, None) if event == "x" else (True, 5, None))
        if event == "x":
            torch.testing.assert_close(optimizer.state_dict() | {"grad_scaler": 0}, before | {"grad_scaler": 0})
        stored = optimizer.state_dict()
        (param,), optimizer = bare([torch.zeros(3).half()], fp16=True, **scaling, **EMA)
        optimizer.load_state_dict(stored)
        scales.append(optimizer.get_loss_scale().item())
    assert scales == [8, 8, 4, 2, 2, 2, 4, 4, 2]


def test_chained_optimizers_share_the_norm_and_skip_together():
    values = random_tensors(1000)
    (params, whole), (first, one), (second, two) = bare(values), bare(values[:1]), bare(values[1:])
    chain, grads = ChainedOptimizer([one, two]), random_tensors(0)
    assert step_with(chain, first + second, grads)[1] == pytest.approx(step_with(whole, params, grads)[1])
    grads[2][0] = math.nan
    success, norm, _ = step_with(chain, first + second, grads)
    assert not success and math.isnan(norm)
    torch.testing.assert_close(first + second, params)


def test_a_residual_gives_back_every_master_exactly():
    every_low_half = torch.arange(0x3F7F0000, 0x3F820000, dtype=torch.int32).view(torch.float32)
    master = torch.cat([every_low_half, -every_low_half, torch.tensor([0.0, -0.0, 1e-42, -1e-42, 3e38])])
    (param,), optimizer = bare([torch.zeros_like(master).bfloat16()], bf16=True, reuse_fp32_param=True)
    state = optimizer.state_dict()
    state["state"][0]["fp32_param"] = master
    optimizer.load_state_dict(state)
    assert torch.equal(param, master.bfloat16())
    assert torch.equal(state_of(optimizer)[0]["fp32_param"].view(torch.int32), master.view(torch.int32))


def test_the_average_can_be_shown_and_restarted():
    params, optimizer = bare(random_tensors(1000), **EMA)
    step_with(optimizer, params, random_tensors(0))
    with optimizer.ema_weights(), pytest.raises(ValueError, match="leave ema_weights"):
        optimizer.step()
    optimizer.reload_model_params()
    assert optimizer.ema_updates == 0 and torch.equal(state_of(optimizer)[0]["ema_params"], params[0])


@pytest.mark.parametrize("reuse", [False, True])
def test_a_parameter_larger_than_a_batch_is_updated_whole(reuse):
    value, grad = torch.randn(2, 1100, 1001, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    adam = {"adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "adam_eps": EPS, "clip_grad": 0}
    params, optimizer = bare([value.bfloat16()], bf16=True, reuse_fp32_param=reuse, lr=LR, weight_decay=DECAY, **adam)
    formula = Formula(value)
    for _ in range(2):
        step_with(optimizer, params, [grad])
        formula.adam(grad.double())
    assert_close(state_of(optimizer)[0]["fp32_param"], formula.p, "the master")


def test_the_work_of_a_step_does_not_grow_with_the_number_of_parameters():
    def activity(count):
        _, optimizer = bare([torch.ones(4, 4).bfloat16()] * count, bf16=True, **EMA)
        with watching() as seen:
            optimizer.step()
        return seen.order, seen.syncs

    assert activity(2) == activity(50) and len(activity(2)[1]) == 1


def test_a_parameter_whose_data_was_replaced_is_refused_until_it_is_back():
    (param,), optimizer = bare([torch.ones(4, 4)])
    view, param.data = param.data, param.data.clone()
    param.main_grad.fill_(1)
    with pytest.raises(ConfigError, match="0 was given new data"):
        optimizer.step()
    param.data = view
    assert optimizer.step()[0] and (param < 1).all()
