"""The flags that describe the model, and the config that they make."""

import argparse
import dataclasses
import warnings
from typing import Literal

import torch.nn.functional as F

from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError
from megatron_npu.options import from_flags, option


@dataclasses.dataclass
class ModelFlags:
    seq_length: int | None = option(None, "Tokens in a sample.", least=1)
    max_position_embeddings: int | None = option(None, "The longest sequence. Default: --seq-length.", least=1)
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = option("learned_absolute", "Positions.")
    use_rotary_position_embeddings: bool = option(False, "The same as --position-embedding-type rope.")
    rotary_base: float = option(10000, "RoPE frequency j is base^(-2j/d).", above=0)
    rotary_percent: float = option(1.0, "The share of each head's channels that RoPE turns.", least=0, most=1)
    rotary_seq_len_interpolation_factor: float | None = option(None, "Divides the positions of RoPE.", above=0)
    rope_scaling_type: Literal["llama3"] | None = option(None, "Slow RoPE's low frequencies, for longer sequences.")
    rope_scaling_factor: float = option(8.0, "Divides those frequencies.", above=0)
    original_max_position_embeddings: float = option(8192, "The longest sequence before that scaling, L.", above=0)
    low_freq_factor: float = option(1.0, "Wavelengths above L over this are scaled in full.", above=0)
    high_freq_factor: float = option(4.0, "Wavelengths below L over this are kept.", above=0)
    group_query_attention: bool = option(False, "Make --num-query-groups count.")
    swiglu: bool = option(False, "A gated SiLU in each MLP, instead of GELU.")
    untie_embeddings_and_output_weights: bool = option(False, "Give the output layer a matrix of its own.")
    make_vocab_size_divisible_by: int = option(128, "Round the vocabulary up to a multiple of this.", least=1)
    padded_vocab_size: int | None = option(None, "Rows of the embedding, instead of that rounding.", least=1)
    gradient_accumulation_fusion: bool = option(True, "Do not add dense gradients straight into main_grad.", level=1)
    num_layers_per_virtual_pipeline_stage: int | None = option(None, "Interleave stages of this many layers.", least=1)
    num_virtual_stages_per_pipeline_rank: int | None = option(None, "Or interleave this many stages a rank.", least=1)
    recompute_activations: bool = option(False, "The same as --recompute-granularity selective.")


MODEL_OPTION_GROUPS: dict[type, str] = {TransformerConfig: "transformer and layout", ModelFlags: "language model"}


def core_transformer_config_from_args(args: argparse.Namespace, config_class: type | None = None) -> TransformerConfig:
    """Fields that a subclass adds are taken from `args` too."""
    config_class = config_class or TransformerConfig
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(config_class) if field.name in args}
    values.update(
        features=from_flags(FeatureConfig, args, pipeline_tensor_shapes=getattr(args, "pipeline_tensor_shapes", None)),
        num_query_groups=(args.num_query_groups or 1) if args.group_query_attention else None,
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else F.gelu,
        pipeline_dtype=args.params_dtype,
    )
    return config_class(**values)


def check_model(args: argparse.Namespace) -> None:
    if args.rope_scaling_type and not args.low_freq_factor < args.high_freq_factor:
        raise ConfigError(f"--high-freq-factor must be above --low-freq-factor {args.low_freq_factor}; raise it")
    if args.context_parallel_size > 1 and args.context_parallel_algo != "ulysses_cp_algo":
        args.notices.append(f"--context-parallel-algo {args.context_parallel_algo} runs as Ulysses, with equal results")
    if args.num_query_groups and not args.group_query_attention:
        args.notices.append("--num-query-groups does nothing without --group-query-attention")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "--optimization-level")  # told below, with the features of other configs
        config = core_transformer_config_from_args(args)
    # Start-up tells of a rule's warning once. With its consequence on `args`, later configs have none to give.
    args.notices += [str(warning.message) for warning in caught]
    for name in ("moe_shared_expert_overlap", "kv_channels", "moe_ffn_hidden_size", "expert_tensor_parallel_size"):
        setattr(args, name, getattr(config, name))
    if args.position_embedding_type == "rope" and (width := int(config.kv_channels * args.rotary_percent)) % 2:
        raise ConfigError(
            f"RoPE turns pairs of channels, but would get {width}; change --kv-channels or --rotary-percent"
        )
