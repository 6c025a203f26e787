"""LoRA runs on pooled ranks, and peft's models to compare them with."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.lora import adapters_off
from megatron_npu.options import from_flags
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify import record
from megatron_npu.training.checkpointing.checkpointer import open_checkpoints
from megatron_npu.training.data.loader import micro_batches
from megatron_npu.training.engines.megatron.state import MegatronState
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.metrics.losses import sum_reports
from tests.launcher import run_on_ranks
from tests.training.hugging_face.models import reopened

RUN = """--seq-length 16 --micro-batch-size 1 --global-batch-size 4 --train-iters 4 --lr 3e-2 --log-interval 1
    --eval-iters 0 --mock-data --tokenizer-type NullTokenizer --vocab-size 60 --moe-token-dispatcher-type alltoall"""
LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2 --lora-r 4 --lora-alpha 6"
PP, CP = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
PARTS = ["q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "o_proj", "gate_proj", "up_proj", "down_proj"]


def loaded_engine(flags):
    engine = record.start_engine(Launch(tuple(flags.split())))
    files = from_flags(CheckpointFlags, engine.args)
    with contextlib.redirect_stdout(io.StringIO()), open_checkpoints(files) as checkpoints:
        checkpoints.load(MegatronState(engine, files))
    return engine


def _first_step(flags):
    engine = loaded_engine(flags)
    with adapters_off(engine.model):
        reports = engine.forward_backward(
            forward_step_func=engine.forward_step_func,
            data_iterator=[micro_batches(engine.datasets["train"], 0, engine.args)],
            model=engine.model,
            num_microbatches=engine.args.num_microbatches,
            seq_length=engine.args.seq_length,
            micro_batch_size=engine.args.micro_batch_size,
            forward_only=True,
        )
    base_loss = engine.mean_losses([sum_reports(reports)])[0].get("lm loss")
    loss = engine.mean_losses([engine.compute_gradients()[0]])[0].get("lm loss")
    samples = [engine.datasets["train"][index] for index in range(engine.args.global_batch_size)]
    batch = [torch.stack([sample[name] for sample in samples]) for name in ("tokens", "labels")]
    return loss, base_loss, batch, list(record._gradients(engine))


def first_step(world_size, flags):
    """The loss with and without the adapters, the tokens and labels, and the whole gradients by name."""
    results = run_on_ranks(world_size, _first_step, flags)
    grads = assembled(piece for result in results for piece in result[3])
    return SimpleNamespace(loss=results[-1][0], base_loss=results[-1][1], batch=results[0][2], grads=grads)


def assembled(pieces):
    """Whole tensors by name. Replicas must be equal to the bit."""
    wholes = {}
    for piece in pieces:
        part = wholes.setdefault(piece.name, np.full(piece.global_shape, np.nan, np.float32))[piece.region]
        is_repeated = piece.is_held & ~np.isnan(part)
        assert np.array_equal(part[is_repeated], piece.values[is_repeated]), piece.name
        part[piece.is_held] = piece.values[piece.is_held]
    assert not any(np.isnan(whole).any() for whole in wholes.values())
    return {name: torch.from_numpy(whole) for name, whole in wholes.items()}


def assert_near(found, expected, what, tolerance=1e-4):
    assert expected.abs().max() > 0, what
    assert (found - expected).abs().max() <= tolerance * expected.abs().max(), what


def random_peft_model(base, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    model = peft.get_peft_model(reopened(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for name, param in model.named_parameters():
            if "lora_" in name:
                param.normal_(0, 0.2)
    return model


def with_adapter(base, folder):
    return pytest.importorskip("peft").PeftModel.from_pretrained(reopened(base), folder)


def loss_of(model, batch):
    tokens, labels = batch
    return F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
