"""Training steps of a GPT on some layout, against the plain reference: losses, every gradient, norm and weights."""

import dataclasses
import functools

import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.core.utils import get_batch_on_this_cp_rank
from megatron_npu.training.gpt import loss_func
from megatron_npu.training.metrics.losses import mean_losses, sum_reports
from tests import reference
from tests.models import (
    GRADIENT_TOLERANCE,
    LENGTH,
    VOCABULARY,
    WEIGHT_TOLERANCE,
    assert_figures_close,
    assert_shards_equal,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
    widened,
)
from tests.rounding import in_float64

MICRO_BATCH = 2
# A large epsilon keeps Adam from magnifying the rounding of gradients near zero; see test_rounding.py.
ADAM = {"lr": 0.01, "weight_decay": 0.1, "adam_eps": 1e-2, "clip_grad": 0.2}


@dataclasses.dataclass(frozen=True)
class Precision:
    """The tolerances, and the epsilon under which they hold."""

    gradients: float = GRADIENT_TOLERANCE
    weights: float = WEIGHT_TOLERANCE
    losses: float = 1e-5
    adam_eps: float = ADAM["adam_eps"]


FP32 = Precision()
FLOAT64 = Precision(gradients=1e-9, weights=1e-9, losses=1e-9, adam_eps=OptimizerConfig.adam_eps)


def micro_batches(count, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCABULARY, (2, count, MICRO_BATCH, LENGTH), generator=generator)
    masks = (torch.rand(count, MICRO_BATCH, LENGTH, generator=generator) > 0.3).float()
    positions = torch.arange(LENGTH).expand(MICRO_BATCH, -1)
    return [
        {"tokens": tokens[i], "labels": labels[i], "loss_mask": masks[i], "position_ids": positions}
        for i in range(count)
    ]


def with_documents(batch):
    """Every fifth token id ends a document. The model gets their lengths, and the reference a mask."""
    is_last = batch["tokens"] % 5 == 0
    document = is_last.cumsum(1) - is_last.long()
    apart = document[:, None, :, None] != document[:, None, None, :]
    mask = apart | torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    packing = PackedSeqParams.from_tokens(batch["tokens"] % 5, 0)
    documents = document + LENGTH * torch.arange(len(document))[:, None]
    return {**batch, "attention_mask": mask, "documents": documents, "packed_seq_params": packing}


def forward_step(data_iterator, model):
    batch = get_batch_on_this_cp_rank(next(data_iterator))
    packed = batch.get("packed_seq_params")
    inputs = batch["tokens"], batch["position_ids"], None if packed else batch.get("attention_mask")
    output = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"], packed_seq_params=packed)
    return output, functools.partial(loss_func, batch["loss_mask"])


def reference_step(weights, config, batches, rotary_percent, scaled=None):
    """Leaves the gradients on `weights`. Returns what should be logged, and the load of each MoE layer."""
    all_tokens = sum(batch["loss_mask"].sum() for batch in batches)
    logged, load = {"lm loss": 0.0}, 0
    for batch in batches:
        inputs = batch["tokens"], batch["labels"], batch.get("attention_mask"), batch["position_ids"]
        options = rotary_percent, scaled, (documents := batch.get("documents"))
        (losses, *further), routings = reference.gpt_at_each_depth(weights, config, *inputs, *options)
        total = (losses * batch["loss_mask"]).sum()
        extra = sum(reference.weighted_router_loss(router_losses, config) for router_losses, _ in routings)
        for depth, ahead in enumerate(further, 1):
            mask, name = reference.shifted(batch["loss_mask"], depth, documents), f"mtp_{depth} loss"
            summed, weight = (ahead * mask).sum(), config.mtp_loss_scaling_factor / len(further)
            extra = extra + weight * summed / (losses.numel() if config.calculate_per_token_loss else mask.sum())
            logged[name] = logged.get(name, 0) + (summed / mask.sum()).item() / len(batches)
        if config.calculate_per_token_loss:
            ((total + extra * losses.numel()) / all_tokens).backward()
        else:
            ((total / batch["loss_mask"].sum() + extra) / len(batches)).backward()
        logged["lm loss"] += total.item() / all_tokens.item()
        for name, loss in (item for router_losses, _ in routings for item in router_losses.items()):
            logged[name] = logged.get(name, 0) + loss.item() / len(routings) / len(batches)
        load = load + torch.stack([counts for _, counts in routings]) if routings else None
    return logged, load


def reference_optimizer(weights, eps=ADAM["adam_eps"]):
    trained = [whole for name, whole in weights.items() if not name.endswith("expert_bias")]
    exempt = {whole for name, whole in weights.items() if whole.dim() == 1 or name.endswith(".bias")}
    groups = [
        {"params": [whole for whole in trained if whole not in exempt], "weight_decay": ADAM["weight_decay"]},
        {"params": [whole for whole in trained if whole in exempt], "weight_decay": 0},
    ]
    return trained, torch.optim.AdamW(groups, lr=ADAM["lr"], eps=eps, foreach=False)


def build_chunks(build):
    """One for each virtual stage."""
    chunks, count = [], parallel_state.get_virtual_pipeline_model_parallel_world_size()
    for index in range(count) if count else [None]:
        parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        chunks.append(build())
    return chunks


def check_training(
    settings,
    model_options=None,
    ddp_options=None,
    global_micro_batches=4,
    steps=2,
    packed=False,
    scaled=None,
    precision=FP32,
):
    """Run on every rank. `scaled` is the reference's form of a `rope_scaling` in `model_options`."""
    config = tiny_config(**settings, finalize_model_grads_func=finalize_model_grads)
    use_layout(config)
    modules = build_chunks(lambda: tiny_gpt(config, **(model_options or {})))
    weights = widened(randomize(modules))
    is_sharded = (ddp_options or {}).get("use_distributed_optimizer", False)
    ddp_config = DistributedDataParallelConfig(**(ddp_options or {}))
    model = [DistributedDataParallel(config, ddp_config, module) for module in modules]
    adam = ADAM | {"adam_eps": precision.adam_eps}
    optimizer = get_megatron_optimizer(OptimizerConfig(**adam, use_distributed_optimizer=is_sharded), model)
    trained, plain_optimizer = reference_optimizer(weights, precision.adam_eps)
    data = parallel_state.get_group("dp")

    for step in range(steps):
        batches = micro_batches(global_micro_batches, seed=step)
        batches = list(map(with_documents, batches)) if packed else batches
        plain_optimizer.zero_grad()
        logged, load = reference_step(
            weights, config, batches, (model_options or {}).get("rotary_percent", 1.0), scaled
        )
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches[data.rank :: data.size]) for _ in model],
            model=model,
            num_microbatches=len(batches) // data.size,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        for chunk in model if is_sharded else ():  # each rank has only its own share of the gradients
            for bucket in (bucket for bucket in chunk.buckets if bucket.is_sharded):
                bucket.grads.copy_(collectives.all_gather(bucket.grads[bucket.owned].clone(), bucket.group).wait())
        grads = grads_of(weights)
        checked = sum(assert_shards_equal(module, grads, main_grad, precision.gradients) for module in modules)
        assert checked >= sum(len(list(module.parameters())) for module in modules)
        lm_loss = {"lm loss": logged.pop("lm loss")}
        lm_loss |= {name: logged.pop(name) for name in list(logged) if name.startswith("mtp_")}
        mtp_losses = collect_mtp_losses(config)
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            assert_figures_close(mean_losses([sum_reports(reports)]) | mtp_losses, lm_loss, precision.losses)
        if load is not None:
            metrics = collect_moe_metrics(model, config)
            assert_figures_close(metrics.losses, logged, precision.losses)
            assert metrics.load.tolist() == load.tolist()

        norm = torch.nn.utils.clip_grad_norm_(trained, ADAM["clip_grad"]).item()
        assert norm > ADAM["clip_grad"]
        plain_optimizer.step()
        biases = sorted(name for name in weights if name.endswith("expert_bias"))
        for name, counts in zip(biases, load if biases else [], strict=True):
            weights[name].data += config.moe_router_bias_update_rate * (counts.mean() - counts).sign()
        succeeded, our_norm, _ = optimizer.step()
        assert succeeded
        assert_figures_close({"grad norm": our_norm}, {"grad norm": norm}, precision.gradients)
        for module in modules:
            assert_shards_equal(module, weights, torch.Tensor.detach, precision.weights)


def check_training_in_float64(settings, **options):
    """With Adam's usual epsilon. What differs in fp32 and agrees here differs by rounding alone."""
    with in_float64():
        check_training({**settings, "params_dtype": torch.float64}, **options, precision=FLOAT64)
