"""The flags that describe the model, and the config that they make."""

import argparse
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch.nn.functional as F

from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.transformer.own_fields import own_fields
from megatron_npu.core.transformer.rotary_embedding import yarn_gain
from megatron_npu.core.transformer.sparse_options import KERNEL_FEATURES, SparseOptions
from megatron_npu.core.transformer.transformer_config import LatentOptions, MLATransformerConfig, TransformerConfig
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import (
    default_of,
    fields_by_name,
    flags_of,
    from_flags,
    option,
    options_of,
    problems_of,
    run_option,
)
from megatron_npu.training.flags import rope as rope_flags
from megatron_npu.training.flags.context_parallel import context_parallel_notices
from megatron_npu.training.flags.delta_net import delta_net_notices
from megatron_npu.training.flags.fp8 import check_fp8_flags
from megatron_npu.training.flags.layer_spec import custom_layer_spec, names_custom_spec
from megatron_npu.training.flags.own_flags import our_view


@dataclasses.dataclass
class ModelFlags:
    seq_length: int | None = run_option(None, "Tokens in a sample.", least=1)
    max_position_embeddings: int | None = run_option(None, "The longest sequence. Default: --seq-length.", least=1)
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = option(
        "learned_absolute", "How the model is told the position of a token."
    )
    use_rotary_position_embeddings: bool = option(False, "The same as --position-embedding-type rope.")
    group_query_attention: bool = option(False, "Use --num-query-groups key and value heads.")
    swiglu: bool = option(False, "A gated SiLU in each MLP, instead of GELU.")
    untie_embeddings_and_output_weights: bool = option(False, "Give the output layer a matrix of its own.")
    make_vocab_size_divisible_by: int = run_option(128, "Round the vocabulary up to a multiple of this.", least=1)
    padded_vocab_size: int | None = option(None, "Rows of the embedding. Default: the rounded vocabulary.", least=1)
    gradient_accumulation_fusion: bool = option(True, "Do not add dense gradients straight into main_grad.", level=1)
    num_layers_per_virtual_pipeline_stage: int | None = run_option(None, "Layers in each virtual stage.", least=1)
    num_virtual_stages_per_pipeline_rank: int | None = run_option(None, "Virtual stages on each rank.", least=1)
    recompute_activations: bool = run_option(False, "The same as --recompute-granularity selective.")
    cp_comm_type: list[str] | None = run_option(
        None, "Megatron's --context-parallel-algo: a2a, p2p, a2a+p2p or all_gather; one, or one for each layer."
    )
    hierarchical_context_parallel_sizes: list[int] | None = run_option(
        None, "The Ulysses degree, then the ring's size."
    )
    post_norm: bool = run_option(False, "With MindSpeed-LLM's gemma2_spec, the same as --norm-after-sublayers.")
    spec: list[str] | None = run_option(None, "MODULE NAME: a ModuleSpec to use for every layer.")


@dataclasses.dataclass
class LatentFlags(LatentOptions):
    q_lora_rank: int | None = option(None, "Width of the query latent. Default: queries have no latent.", least=1)
    kv_lora_rank: int = option(32, "Width of the key and value latent.", least=1)
    qk_head_dim: int = option(128, "Channels of a query or key head that RoPE does not rotate.", least=0)
    qk_pos_emb_head_dim: int = option(64, "Channels of a query or key head that RoPE rotates.", least=2)
    v_head_dim: int = option(128, "Channels of a value head.", least=1)
    mla_fa_without_pad: bool = option(False, "Values always go to attention at their own width.", inert=True)
    mla_up_proj_tp_overlap: bool = option(False, "The up-projections overlap as other linears do.", inert=True)
    enable_mla_absorb: bool = option(
        False, "Sparse attention always absorbs the up-projections; dense attention never does.", inert=True
    )


MODEL_OPTION_GROUPS: dict[type, str] = {
    TransformerConfig: "transformer and layout",
    ModelFlags: "language model",
    rope_flags.RopeFlags: "rotary positions",
    LatentFlags: "latent attention",
    FeatureConfig: "features",
}
MODEL_OPTIONS = fields_by_name(*MODEL_OPTION_GROUPS)
MODEL_DEFAULTS = {name: default_of(field) for name, field in MODEL_OPTIONS.items()}
UPSTREAM_NAMES = {"num_experts": "num_moe_experts", "norm_epsilon": "layernorm_epsilon"}  # Megatron's, on `args`
# `options_in_effect` translates these into other options.
_SPELLINGS = {"group_query_attention", "use_rotary_position_embeddings", *rope_flags.SPELLINGS}
_ARCHITECTURAL = {name for name, field in MODEL_OPTIONS.items() if field.metadata["option"].changes_model} - _SPELLINGS


def options_in_effect(args: argparse.Namespace) -> dict[str, Any]:
    """The options that change the model, each under one name. Options that `args` lacks are left out."""
    values = vars(args) | getattr(args, "replaced_options", {}) | rope_flags.rope_translations(args)
    if (is_grouped := values.get("group_query_attention")) is not None:
        values["num_query_groups"] = (values.get("num_query_groups") or 1) if is_grouped else None
    if values.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    if values.get("multi_latent_attention") and values.get("position_embedding_type") == "none":
        values["position_embedding_type"] = "rope"  # latent attention applies RoPE in any case
    return {name: value for name, value in values.items() if name in _ARCHITECTURAL}


def architecture_of(args: argparse.Namespace) -> Architecture:
    """Before or after validation. Options that `args` lacks have their defaults."""
    values = {name: MODEL_DEFAULTS[name] for name in MODEL_OPTIONS if name in _ARCHITECTURAL} | options_in_effect(args)
    unused = set(rope_flags.ALL_SCALING_OPTIONS) - set(rope_flags.SCALING_OPTIONS.get(values["rope_scaling_type"], ()))
    if not (values["multi_latent_attention"] or values["position_embedding_type"] == "rope"):
        unused = {"rotary_percent", *rope_flags.REACH_OPTIONS}
    if values["rotary_seq_len_interpolation_factor"] == 1:
        values["rotary_seq_len_interpolation_factor"] = None
    return Architecture.of_options({name: value for name, value in values.items() if name not in unused})


def _latent_rope_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The flags scale scores by the gain of mscale_all_dim, where the config's own rule would take mscale's."""
    rope = rope_flags.with_one_rope_spelling(args)
    if rope.rope_scaling_type != "yarn" or not rope.rope_scaling_original_max_position_embeddings:
        plain = {"rope_type": "rope", "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        return plain | {"rotary_percent": rope.rotary_percent}
    gain = yarn_gain(rope.rope_scaling_factor, rope.rope_scaling_mscale_all_dim)
    return {
        "rope_type": "yarn",
        "rope_scaling": None,  # the fields below say it
        "rotary_percent": rope.rotary_percent,
        "rotary_scaling_factor": rope.rope_scaling_factor,
        "max_position_embeddings": rope.rope_scaling_original_max_position_embeddings,
        "mscale": rope.rope_scaling_mscale,
        "mscale_all_dim": rope.rope_scaling_mscale_all_dim,
        "softmax_scale": gain**2 * (args.qk_head_dim + args.qk_pos_emb_head_dim) ** -0.5,
    }


def _keep_own_fields(values: dict[str, Any], config_class: type, args: argparse.Namespace) -> None:
    """A field of a program's own takes the value of that program's flag, and never that of ours."""
    for name, default in own_fields(config_class).items():
        if values.pop(name, default) != default:
            raise ConfigError(
                f"{config_class.__name__} declares {name}, so {flags_of(MODEL_OPTIONS[name])[0]} would not reach the "
                "standard layers; drop that field, or give the program a flag of its own for it"
            )
        if name in getattr(args, "replaced_options", ()) and name in args:
            values[name] = vars(args)[name]


def core_transformer_config_from_args(args: argparse.Namespace, config_class: type | None = None) -> TransformerConfig:
    """Fields that a subclass adds are taken from `args` too."""
    if config_class in (None, TransformerConfig) and getattr(args, "multi_latent_attention", False):
        config_class = MLATransformerConfig
    config_class = config_class or TransformerConfig
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(config_class) if field.name in args}
    ours = our_view(args)  # a program may have taken the name of one of our later options
    values.update({name: getattr(ours, name) for name in values.keys() & MODEL_OPTIONS.keys()})
    _keep_own_fields(values, config_class, args)
    values.update(
        features=from_flags(FeatureConfig, ours, pipeline_tensor_shapes=getattr(args, "pipeline_tensor_shapes", None)),
        **{name: getattr(ours, name, None) for name in ("cp_comm_type", "hierarchical_context_parallel_sizes")},
        num_query_groups=(args.num_query_groups or 1) if args.group_query_attention else None,
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else F.gelu,
        pipeline_dtype=args.params_dtype,
        rope_scaling=rope_flags.rope_scaling_from_args(args),
    )
    if issubclass(config_class, MLATransformerConfig):
        values.update(_latent_rope_fields(args))
    config = config_class(**values)
    # After the rules: they keep Megatron's limits on --variable-seq-lengths, though each of our dispatchers takes it.
    config.variable_seq_lengths |= not getattr(our_view(args), "pad_to_seq_lengths", True)
    return config


def check_model(args: argparse.Namespace) -> None:
    raise_config_problems(problems_of(args, _check_config, rope_flags.check_rope, _check_layers, check_fp8_flags))


def _check_layers(args: argparse.Namespace) -> None:
    args.notices += _unused_flags(args)
    if not names_custom_spec(args):  # a user's module is imported later, once it can call get_args()
        custom_layer_spec(args)
    elif args.num_moe_experts and (args.moe_layer_freq not in (1, -1) or (args.first_k_dense_replace or 0) > 0):
        raise ConfigError("--spec gives one kind of layer for all; drop --moe-layer-freq and --first-k-dense-replace")
    if args.enable_dsa_indexer and not args.multi_latent_attention:
        raise ConfigError(
            "--enable-dsa-indexer needs --multi-latent-attention; add that flag, or drop the indexer's flags"
        )
    if names_custom_spec(args) and args.post_norm:
        args.notices.append("--post-norm is left to your --spec; --norm-after-sublayers gives our layers those norms")
    if args.mtp_num_layers and args.position_embedding_type == "learned_absolute":
        raise ConfigError("--mtp-num-layers cannot be combined with learned positions; set --position-embedding-type")


def _unused_flags(args: argparse.Namespace) -> Iterator[str]:
    sparse = [field for field, spec in options_of(SparseOptions) if not spec.inert]
    latent = [field for field, spec in options_of(LatentFlags) if not (spec.inert or field in sparse)]
    sparse += [MODEL_OPTIONS[name] for name in KERNEL_FEATURES]
    mtp = [field for field, _ in options_of(TransformerConfig) if field.name.startswith(("mtp_loss", "mtp_mem"))]
    for fields, need in ((latent, "multi_latent_attention"), (sparse, "enable_dsa_indexer"), (mtp, "mtp_num_layers")):
        given = [flags_of(field)[0] for field in fields if getattr(args, field.name) != field.default]
        if given and not getattr(args, need):
            yield f"without --{need.replace('_', '-')} there is no use for {', '.join(given)}"


def _check_config(args: argparse.Namespace) -> None:
    if args.num_query_groups and not args.group_query_attention:
        args.notices.append("--num-query-groups does nothing without --group-query-attention")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "--optimization-level")  # start-up reports that for all configs together
        config = core_transformer_config_from_args(args)
    # Start-up prints each rule's warning once. What the rules set is copied to `args`, so later configs do not warn.
    args.notices += [str(warning.message) for warning in caught]
    args.notices += context_parallel_notices(config)
    args.notices += delta_net_notices(config)
    for name in ("moe_shared_expert_overlap", "kv_channels", "moe_ffn_hidden_size", "expert_tensor_parallel_size"):
        setattr(args, name, getattr(config, name))
