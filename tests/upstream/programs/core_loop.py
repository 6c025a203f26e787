"""A training loop for Megatron Core's API, with the variations that users' loops have. The tests port it first."""

import functools
import os

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import compile_helpers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import finalize_model_grads
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.training.tokenizer.tokenizer import _NullTokenizer

LENGTH, BATCH, STEPS, RATE = 16, 4, 4, 0.01


def start(tp, pp, ep):
    parallel_state.destroy_model_parallel()
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    model_parallel_cuda_manual_seed(123)


def build_model(experts, bf16):
    dtype = torch.bfloat16 if bf16 else torch.float32
    config = TransformerConfig(
        num_layers=2,
        hidden_size=12,
        num_attention_heads=4,
        use_cpu_initialization=True,
        pipeline_dtype=dtype,
        params_dtype=dtype,
        bf16=bf16,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_backend=AttnBackend.local,
        num_moe_experts=experts,
        add_bias_linear=experts is None,
    )
    model = GPTModel(
        config=config,
        transformer_layer_spec=gpt_layer_specs.get_gpt_layer_local_spec(experts),
        vocab_size=100,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    return Float16Module(config, model) if bf16 else model


def batches(corpus):
    if torch.distributed.get_rank() == 0:
        compile_helpers()
    torch.distributed.barrier()
    null = MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=LENGTH)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        tokenizer=_NullTokenizer(vocab_size=LENGTH) if corpus else null,
        **({"blend": ([corpus], None), "split": "100,0,0"} if corpus else {}),
    )
    kind = GPTDataset if corpus else MockGPTDataset
    samples = BlendedMegatronDatasetBuilder(kind, [64, None, None], lambda: True, config).build()[0]
    rank, size = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    own = torch.utils.data.Subset(samples, range(rank, 64, size))
    return iter(torch.utils.data.DataLoader(own, batch_size=BATCH // size))


def loss_func(mask, per_token):
    loss = (per_token.float() * mask).sum() / mask.sum()
    return loss, {"lm loss": loss}


def forward_step(iterator, model):
    batch = next(iterator)
    output = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return output, functools.partial(loss_func, batch["loss_mask"])


def run_step(model, iterator, forward_only=False):
    """The mean loss over all ranks that have one."""
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iterator,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH // parallel_state.get_data_parallel_world_size(),
        decoder_seq_length=LENGTH,
        forward_only=forward_only,
    )
    total = torch.tensor([sum(report["lm loss"].item() for report in reports), float(len(reports))])
    torch.distributed.all_reduce(total)
    return float(total[0] / total[1])


def train(model, iterator, style):
    if style != "bare":
        is_sharded = style == "distributed optimizer"
        settings = DistributedDataParallelConfig(overlap_grad_reduce=is_sharded, use_distributed_optimizer=is_sharded)
        model = DistributedDataParallel(config=model.config, ddp_config=settings, module=model)
    if style == "distributed optimizer":
        settings = OptimizerConfig(lr=RATE, weight_decay=0, clip_grad=0, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(settings, [model])
        OptimizerParamScheduler(optimizer, RATE, RATE, RATE, 0, STEPS, "constant", 0, 0, STEPS, "constant").step(1)
        model.config.finalize_model_grads_func, model.config.no_sync_func = finalize_model_grads, model.no_sync
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        if style in ("copied gradients", "distributed optimizer"):
            model.zero_grad_buffer()
        losses.append(run_step(model, iterator))
        if style in ("wrapped", "copied gradients"):
            finalize_model_grads([model])
        for param in model.parameters() if style == "copied gradients" else ():
            param.grad = param.main_grad.clone()
        optimizer.step()
    return model, losses


def main(folder, style="bare", tp=1, pp=1, ep=1, experts=None, bf16=False, corpus=None):
    """The loss of each step; then that of the trained model, and of a new one loaded from it on another layout."""
    start(tp, pp, ep)
    model, losses = train(build_model(experts, bf16), batches(corpus), style)
    losses.append(run_step(model, batches(corpus), forward_only=True))
    os.makedirs(folder, exist_ok=True)
    dist_checkpointing.save(sharded_state_dict=model.sharded_state_dict(prefix=""), checkpoint_dir=folder)

    start(1, torch.distributed.get_world_size() // pp, 1)
    model = build_model(experts, bf16)
    state = dist_checkpointing.load(sharded_state_dict=model.sharded_state_dict(prefix=""), checkpoint_dir=folder)
    model.load_state_dict(state)
    return [*losses, run_step(model, batches(corpus), forward_only=True)]
