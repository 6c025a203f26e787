"""From configs to an optimizer: the rules between them, and the parameter groups."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from torch.nn import Parameter

from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.features import FeatureConfig, features_of
from megatron_npu.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron_npu.core.optimizer.optimizer import MegatronOptimizer
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig
from megatron_npu.errors import ConfigError, raise_config_problems

ParamCondition = Callable[[str, Parameter], bool]


def optimizer_problems(
    config: OptimizerConfig, ddp_config: DistributedDataParallelConfig, features: FeatureConfig
) -> Iterator[str]:
    """A sentence for each broken rule that no one of these configs can check alone."""
    if config.use_distributed_optimizer != ddp_config.use_distributed_optimizer:
        yield "use_distributed_optimizer differs between OptimizerConfig and DistributedDataParallelConfig; set both"
    if features.swap_optimizer and not config.use_distributed_optimizer:
        yield "--swap-optimizer needs --use-distributed-optimizer; set that, or drop the first"
    if config.optimizer == "sgd" and features.optimizer_selection == "fused_ema_adamw":
        yield "--optimizer-selection fused_ema_adamw needs --optimizer adam or muon; set that, or drop the first"
    if config.is_muon and config.fp16:
        yield f"--optimizer {config.optimizer} cannot be combined with --fp16; use --bf16"
    if config.has_dynamic_loss_scale and config.min_loss_scale > config.initial_loss_scale:
        yield f"--min-loss-scale {config.min_loss_scale} is above --initial-loss-scale; lower it"


def get_megatron_optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[DistributedDataParallel],
    no_weight_decay_cond: ParamCondition | None = None,
    scale_lr_cond: ParamCondition | None = None,
    lr_mult: float = 1.0,
    use_gloo_process_groups: bool = True,
) -> MegatronOptimizer:
    """By default biases and all one-dimensional parameters get no weight decay. No gloo side group is ever needed."""
    if not model_chunks or not all(isinstance(chunk, DistributedDataParallel) for chunk in model_chunks):
        raise ConfigError("the optimizer works on flat buffers; wrap each model chunk in DistributedDataParallel")
    features = features_of(model_chunks[0].config)
    raise_config_problems(
        problem for chunk in model_chunks for problem in optimizer_problems(config, chunk.ddp_config, features)
    )
    is_exempt = no_weight_decay_cond or (lambda name, param: name.endswith(".bias") or param.dim() == 1)
    groups: dict[tuple[float, float], list[Parameter]] = defaultdict(list)
    for chunk in model_chunks:
        trained = {param for bucket in chunk.buckets for param in bucket.starts}
        for name, param in chunk.named_parameters():
            if param.requires_grad != (param in trained):
                raise ConfigError(f"{name} was frozen or thawed too late; do that before DistributedDataParallel")
            if param.requires_grad:
                is_scaled = scale_lr_cond is not None and scale_lr_cond(name, param)
                groups[0.0 if is_exempt(name, param) else 1.0, lr_mult if is_scaled else 1.0].append(param)
    param_groups = [
        {
            "params": params,
            "wd_mult": decay,
            "lr_mult": rate,
            "lr": (config.lr or 0.0) * rate,
            "weight_decay": config.weight_decay * decay,
        }
        for (decay, rate), params in groups.items()
    ]
    optimizer_class = DistributedOptimizer if config.use_distributed_optimizer else MegatronOptimizer
    return optimizer_class(config, model_chunks, param_groups, features)
