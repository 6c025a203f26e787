"""The stored state has no layout: any layout and any way of keeping it resumes from any other."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core import dist_checkpointing, parallel_state
from megatron_npu.core.dist_checkpointing.mapping import ShardedTensor
from megatron_npu.core.parameters.sharding import Box
from tests.core.optimizer.helpers import DISTRIBUTED, EMA, OVERLAPPED, Trainer, wrap
from tests.launcher import run_on_ranks
from tests.models import MOE, tiny_config, use_layout


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_a_flat_range_cuts_a_box_into_boxes_that_hold_each_element_once(shape, random):
    local = torch.arange(torch.Size(shape).numel()).view(shape)
    view = local.permute(random.sample(range(len(shape)), len(shape)))
    view = random.choice(view.chunk(2, random.randrange(len(shape))))
    for _ in range(20):
        start, stop = sorted(random.randint(0, local.numel()) for _ in range(2))
        found = torch.zeros_like(view)
        for part in Box.of(view, (0,) * len(shape)).within(start, stop):
            found[part.region] += part.view(local.view(-1)[start:stop]) + 1
        assert torch.equal(found, (view + 1) * (start <= view) * (view < stop))


def stored(folder):
    tensors = dist_checkpointing.load_plain_tensors(folder)
    return {key: value for key, value in tensors.items() if torch.is_tensor(value)}


def train_and_save(settings, folder):
    trainer = Trainer({**MOE, **settings})
    trainer.train(range(2))
    trainer.save(folder / "first")
    norms = trainer.train(range(2, 4))
    trainer.save(folder / "unbroken")
    return norms


def resume(settings, folder):
    trainer = Trainer({**MOE, **settings}, seed=1)
    trainer.load(folder / "first")
    trainer.save(folder / "copy")
    norms = trainer.train(range(2, 4))
    trainer.save(folder / "resumed")
    return norms


REUSE, SWAP = {"bf16": True, "reuse_fp32_param": True}, {"swap_optimizer": True}
SEQUENTIAL = {"moe_grouped_gemm": False}


@pytest.mark.parametrize(
    "settings",
    [{**OVERLAPPED, **EMA}, {**DISTRIBUTED, "optimizer": "sgd", **REUSE}],
    ids=["ema", "sgd-reuse"],
)
def test_the_same_layout_resumes_bit_for_bit(settings, tmp_path):
    assert run_on_ranks(2, train_and_save, settings, tmp_path) == run_on_ranks(2, resume, settings, tmp_path)
    torch.testing.assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((4, {"tp": 2, **DISTRIBUTED, **EMA}), (1, {**SEQUENTIAL, **EMA})),
        ((1, {**EMA}), (4, {"ep": 2, **SEQUENTIAL, **OVERLAPPED, **SWAP})),
        ((4, {"pp": 2, **DISTRIBUTED}), (2, {**DISTRIBUTED, **EMA})),
        ((2, {**DISTRIBUTED, **REUSE}), (2, {"bf16": True, "optimizer_selection": "fused_torch_adamw"})),
        ((2, {"bf16": True, **DISTRIBUTED, **SWAP}), (2, {**OVERLAPPED, **REUSE})),
    ],
    ids=["tp-to-serial", "serial-to-ep", "pp-to-ema", "from-reuse", "swap-to-reuse"],
)
def test_another_layout_carries_on(before, after, tmp_path):
    norms = run_on_ranks(before[0], train_and_save, before[1], tmp_path)[0]
    assert run_on_ranks(after[0], resume, after[1], tmp_path)[0] == pytest.approx(norms, rel=1e-4)
    first, copy = stored(tmp_path / "first"), stored(tmp_path / "copy")
    assert "optimizer.state.exp_avg_sq.decoder.layers.1.mlp.experts.experts.linear_fc1.weight" in copy
    for key, tensor in copy.items():  # an average that was not stored starts from the masters
        assert torch.equal(tensor, first[key if key in first else key.replace("ema_params", "fp32_param")]), key


class Renamed(torch.nn.Linear):
    def sharded_state_dict(self):
        rank = parallel_state.get_group("dp").rank
        return {"w": ShardedTensor.from_rank_offsets("mine", self.weight, prepend_axis_num=1, replica_id=rank)}


def save_users_module(folder):
    use_layout(tiny_config())
    torch.manual_seed(0)
    model, optimizer = wrap(Renamed(21, 10, bias=False), **DISTRIBUTED)
    dist_checkpointing.save(optimizer.sharded_state_dict({"any": [model.sharded_state_dict()]}), folder)
    return model.module.weight.tolist()


def test_a_users_own_entry_names_and_places_the_state(tmp_path):
    weight = run_on_ranks(4, save_users_module, tmp_path / "saved")[0]
    assert stored(tmp_path / "saved")["optimizer.state.fp32_param.mine"].tolist() == [weight]
