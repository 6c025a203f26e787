"""A GPT with its optimizer on any layout, and a bare list of tensors with one."""

import dataclasses

import torch

from megatron_npu.core import dist_checkpointing, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.transformer.module import Float16Module
from tests.equivalence import ADAM, MICRO_BATCH, forward_step, micro_batches
from tests.models import LENGTH, randomize, tiny_config, tiny_gpt, use_layout

DISTRIBUTED = {"use_distributed_optimizer": True}
OVERLAPPED = {**DISTRIBUTED, "overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 300}
EMA = {"optimizer_selection": "fused_ema_adamw"}


def _configs(settings):
    """Deals the settings out to the three configs that have such fields."""
    ddp, optimizer = (
        {field.name: settings[field.name] for field in dataclasses.fields(config) if field.name in settings}
        for config in (DistributedDataParallelConfig, OptimizerConfig)
    )
    rest = {name: value for name, value in settings.items() if name not in ddp | optimizer or name in ("bf16", "fp16")}
    return (
        tiny_config(**rest, finalize_model_grads_func=finalize_model_grads),
        DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True, **ddp}),
        OptimizerConfig(**{**ADAM, **optimizer}),
    )


def wrap(module, **settings):
    config, ddp_config, optimizer_config = _configs(settings)
    model = DistributedDataParallel(config, ddp_config, module)
    return model, get_megatron_optimizer(optimizer_config, [model])


def bare(values, **settings):
    """Returns parameters with these values, and their optimizer."""
    params = torch.nn.ParameterList(value.clone() for value in values)
    return list(params), wrap(params, **settings)[1]


class Trainer:
    def __init__(self, settings, seed=0):
        self.config, ddp_config, optimizer_config = _configs(settings)
        use_layout(self.config)
        self.modules = []
        for stage in range(settings["vpp"]) if "vpp" in settings else [None]:
            parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
            self.modules.append(tiny_gpt(self.config, share_embeddings_and_output_weights=True))
        self.initial_weights = randomize(self.modules, seed)
        is_half = self.config.bf16 or self.config.fp16
        cast = [Float16Module(self.config, module) if is_half else module for module in self.modules]
        self.model = [DistributedDataParallel(self.config, ddp_config, module) for module in cast]
        self.optimizer = get_megatron_optimizer(optimizer_config, self.model)
        self.config.grad_scale_func = self.optimizer.scale_loss

    def backward(self, step):
        data = parallel_state.get_group("dp")
        batches = micro_batches(4, seed=step)[data.rank :: data.size]
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in self.model],
            model=self.model,
            num_microbatches=len(batches),
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )

    def train(self, steps):
        """Returns each step's norm."""
        norms = []
        for step in steps:
            self.backward(step)
            norms.append(self.optimizer.step()[1])
        return norms

    def weights(self):
        return torch.cat([tensor.flatten() for chunk in self.model for tensor in chunk.state_dict().values()])

    def state(self, **options):
        models = [chunk.sharded_state_dict() for chunk in self.model]
        return {"model": models, "optimizer": self.optimizer.sharded_state_dict(models, **options)}

    def save(self, folder):
        dist_checkpointing.save(self.state(), folder)

    def load(self, folder):
        with_ema = "ema_updates" in dist_checkpointing.load_common_state_dict(folder)["optimizer"]
        state = dist_checkpointing.load(self.state(is_loading=True, with_ema=with_ema), folder)
        self.optimizer.load_state_dict(state["optimizer"])
