"""--o2-optimizer and --o2-gradient."""

import pytest
import torch

from tests.core.optimizer.helpers import DISTRIBUTED, bare, wrap
from tests.equivalence import ADAM
from tests.models import assert_close
from tests.training.commands import EP, FAST, MOE, OVERLAP, figures, pretrain_on


@pytest.mark.parametrize("memory", [{}, {"reuse_fp32_param": True}, {"swap_optimizer": True, **DISTRIBUTED}])
def test_moments_are_rounded_to_bf16_after_each_update(memory):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(16, 8, generator=generator).bfloat16()
    (param,), optimizer = bare([start], bf16=True, o2_optimizer=True, clip_grad=0, **memory)
    master, first, second = start.float(), torch.zeros(16, 8), torch.zeros(16, 8)
    for step in range(1, 5):
        grad = param.main_grad.copy_(torch.randn(16, 8, generator=generator)).clone()
        optimizer.step()
        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        update = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + ADAM["adam_eps"])
        master = master - ADAM["lr"] * (update + ADAM["weight_decay"] * master)
        first, second = first.bfloat16().float(), second.bfloat16().float()
    state = optimizer.state_dict()["state"][0]
    for name, expected in {"fp32_param": master, "exp_avg": first, "exp_avg_sq": second}.items():
        assert_close(state[name], expected, name, 1e-6)
    assert sum(optimizer.held_bytes()) / 128 == (6.125 if "reuse_fp32_param" in memory else 8)


def test_gradients_accumulate_in_bf16_in_spite_of_the_fusion():
    module = torch.nn.ParameterList([torch.ones(4, 4, dtype=torch.bfloat16)])
    param = module[0]
    model, _ = wrap(module, bf16=True, o2_gradient=True, gradient_accumulation_fusion=True)
    for scale in (256, 1, 1):  # in bf16, 256 + 1 is 256
        (param * scale).sum().backward()
    assert param.main_grad.dtype == torch.bfloat16 and (param.main_grad == 256).all()
    assert not model.config.gradient_accumulation_fusion


def test_a_run_stays_near_the_fp32_one_and_resumes_either_way(tmp_path):
    plain = f"{MOE} {EP} {FAST} {OVERLAP} --bf16 --use-distributed-optimizer --train-iters 3 --lr 1e-3"
    narrow = f"{plain} --o2-gradient --o2-optimizer"
    unbroken, expected = pretrain_on(2, narrow), pretrain_on(2, plain)
    assert figures(unbroken) != figures(expected)
    assert figures(unbroken) == pytest.approx(figures(expected), rel=0.02)
    pretrain_on(2, f"{narrow} --save {tmp_path} --exit-interval 1")
    assert figures(pretrain_on(2, f"{narrow} --load {tmp_path}")) == figures(unbroken, after=1)
    assert figures(pretrain_on(2, f"{plain} --load {tmp_path}")) == pytest.approx(figures(unbroken, after=1), rel=0.02)
