"""The shape and the maths of a transformer, under Megatron's field names."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.context_parallel.method import ranks_dividing_heads
from megatron_npu.core.features import BalancingType, FeatureConfig, apply_rules
from megatron_npu.core.model_parallel_config import ModelParallelConfig
from megatron_npu.core.ops.kernels import FLAGS, Kernels, choose_kernels
from megatron_npu.core.parameters.sharding import Initializer
from megatron_npu.core.runtime.stage_placement import StagePlacement, stage_placement
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.transformer.activation_options import ActivationOptions, settle_activation
from megatron_npu.core.transformer.delta_net_options import DeltaNetOptions, delta_net_problems
from megatron_npu.core.transformer.fp8 import Fp8Options, fp8_problems
from megatron_npu.core.transformer.layer_options import LayerOptions, layer_problems
from megatron_npu.core.transformer.layer_pattern import is_in_moe_pattern, real_layers
from megatron_npu.core.transformer.layer_pattern import layer_pattern as layer_pattern
from megatron_npu.core.transformer.own_fields import own_fields, warn_of_own_fields
from megatron_npu.core.transformer.rotary_embedding import RopeScaling
from megatron_npu.core.transformer.shortcut_options import (
    ShortcutOptions,
    router_width,
    shortcut_problems,
    zero_expert_count,
)
from megatron_npu.core.transformer.sparse_options import SparseOptions, sparse_problems
from megatron_npu.core.transformer.upstream_fields import KernelHints, UnbuiltFields
from megatron_npu.core.utils import init_method_normal, scaled_init_method_normal
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.limits import EXPERTS_IN_ALL_LAYERS, product_problems
from megatron_npu.options import above_level, describe_switched_off, off_value, option, run_option, value_problems

_Config = TypeVar("_Config", bound="TransformerConfig")
_RECOMPUTE_MODULES = ("core_attn", "mlp", "moe", "moe_act", "mla_up_proj", "layernorm")
_OFFLOAD_MODULES = ("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act")


@dataclasses.dataclass
class TransformerConfig(
    ModelParallelConfig,
    ActivationOptions,
    DeltaNetOptions,
    Fp8Options,
    LayerOptions,
    ShortcutOptions,
    UnbuiltFields,
    KernelHints,
):
    """A field typed without None, whose default is None, is derived from the others when it is not given."""

    num_layers: int = option(0, "Transformer layers.", least=1)
    num_layers_in_first_pipeline_stage: int | None = run_option(
        None, "Layers on the first pipeline rank.", flags=["--decoder-first-pipeline-num-layers"], least=0
    )
    num_layers_in_last_pipeline_stage: int | None = run_option(
        None, "Layers on the last pipeline rank.", flags=["--decoder-last-pipeline-num-layers"], least=0
    )
    hidden_size: int = option(0, "Width of the residual stream.", least=1)
    num_attention_heads: int = option(0, "Query heads per layer.", least=1)
    num_query_groups: int = option(None, "Key and value heads; counts only with --group-query-attention.", least=1)
    kv_channels: int = option(None, "Width of one head. Default: hidden size / heads.", least=1)
    ffn_hidden_size: int = option(None, "Inner width of an MLP. Default: 4 x hidden, 2/3 of it with SwiGLU.", least=1)
    hidden_dropout: float = run_option(0.1, "Dropout after the embedding and each sublayer.", least=0, most=1)
    attention_dropout: float = run_option(0.1, "Dropout on the attention weights.", least=0, most=1)
    softmax_scale: float | None = None
    normalization: Literal["LayerNorm", "RMSNorm"] = option("LayerNorm", "The kind of every norm.")
    layernorm_epsilon: float = option(1e-5, "The epsilon of every norm.", flags=["--norm-epsilon"], least=0)
    qk_layernorm: bool = option(False, "Norm each query and key head before RoPE.")
    add_bias_linear: bool = option(True, "No bias in attention, MLPs and routers.", flags=["--disable-bias-linear"])
    add_qkv_bias: bool = option(False, "A bias in the QKV projection, despite --disable-bias-linear.")
    gated_linear_unit: bool = False
    activation_func: Callable[[Tensor], Tensor] = F.gelu
    init_method_std: float = run_option(0.02, "Standard deviation of the initial weights.", least=0)
    init_method: Initializer | None = None
    output_layer_init_method: Initializer | None = None
    calculate_per_token_loss: bool = run_option(False, "Average over the global batch's tokens, not per micro-batch.")

    recompute_granularity: Literal["full", "selective"] | None = run_option(
        None, "Run whole layers, or the --recompute-modules, again in backward."
    )
    recompute_method: Literal["uniform", "block"] | None = run_option(
        None, "Recompute all layers in groups of N (uniform), or only the first N of a stage (block)."
    )
    recompute_num_layers: int | None = run_option(None, "The N of --recompute-method.", least=0)
    recompute_modules: list[str] | None = run_option(
        None, f"What selective recompute covers, out of {', '.join(_RECOMPUTE_MODULES)}. Default: core_attn."
    )
    moe_layer_recompute: bool = run_option(False, "Run each MoE layer again in backward.")

    num_moe_experts: int | None = option(None, "Routed experts in each MoE layer.", flags=["--num-experts"], least=1)
    moe_layer_freq: int | list[int] = option(
        1, "Every n-th layer is MoE, or those with a 1 in a list such as [0]*1+[1]*3.", parse=layer_pattern
    )
    moe_ffn_hidden_size: int = option(
        None,
        "Inner width of a routed expert. Default: --ffn-hidden-size.",
        flags=["--moe-ffn-hidden-size", "--moe-intermediate-size"],
        least=1,
    )
    moe_grouped_gemm: bool = run_option(False, "Run all local experts in one grouped matmul per projection.")
    moe_token_dispatcher_type: Literal["allgather", "alltoall", "alltoall_seq"] = run_option(
        "allgather", "How tokens reach their experts."
    )
    moe_shared_expert_intermediate_size: int | None = option(
        None, "Inner width of the shared expert, which every token passes.", least=1
    )
    moe_shared_expert_overlap: bool = option(False, "Run the shared expert while the all-to-all is in flight.", level=2)
    moe_router_topk: int = option(2, "Experts per token.", least=1)
    moe_router_score_function: Literal["softmax", "sigmoid"] = option("softmax", "How logits become scores.")
    moe_router_pre_softmax: bool = option(False, "Take the softmax over all experts, before the top-k.")
    moe_router_topk_scaling_factor: float | None = option(None, "Multiplies the routing weights.", above=0)
    moe_router_num_groups: int | None = option(None, "Groups of adjacent experts, for group-limited routing.", least=1)
    moe_router_group_topk: int | None = option(None, "Groups that a token may choose from.", least=1)
    moe_router_dtype: Literal["fp32", "fp64"] | None = run_option(None, "The router's precision. Default: the model's.")
    moe_router_enable_expert_bias: bool = option(False, "Balance the load by a bias on the choice of experts.")
    moe_router_bias_update_rate: float = run_option(1e-3, "The step by which the expert bias is updated.", least=0)
    moe_router_load_balancing_type: BalancingType = run_option(
        "aux_loss",
        "What the balance loss covers: each micro-batch (aux_loss), each sequence (seq_aux_loss) or nothing (none). "
        "MindSpeed-LLM's pai_megatron_aux_loss and softmax_topk also take the softmax over all experts.",
    )
    moe_aux_loss_coeff: float = run_option(0.0, "Weight of the balance loss.", least=0)
    moe_z_loss_coeff: float | None = run_option(None, "Weight of the loss that keeps router logits small.", least=0)
    moe_input_jitter_eps: float | None = run_option(None, "Multiply the router's input by U(1-eps, 1+eps).", least=0)
    moe_expert_capacity_factor: float | None = run_option(
        None, "Drop an expert's tokens beyond this multiple of the mean load."
    )
    moe_token_drop_policy: Literal["probs", "position"] = run_option(
        "probs", "An expert over capacity keeps the tokens of the highest weights, or the earliest."
    )
    moe_pad_expert_input_to_capacity: bool = run_option(False, "Pad each expert to its capacity with rows of weight 0.")
    moe_apply_probs_on_input: bool = option(False, "Weight an expert's input instead of its activation.")

    # Megatron's switches between kernels of equal result.
    attention_softmax_in_fp32: bool = run_option(False, "The softmax of attention is always in fp32.")
    masked_softmax_fusion: bool = option(True, "Attention is always fused.", inert=True)
    bias_dropout_fusion: bool = option(True, "Bias and dropout are separate ops.", inert=True)
    apply_rope_fusion: bool = option(True, "RoPE is always one op.", flags=["--no-rope-fusion"], inert=True)
    moe_permute_fusion: bool = option(
        False,
        "Order tokens by expert and back in fused kernels: Ascend's, or Triton's on a GPU.",
        flags=["--moe-permute-fusion", "--use-fused-moe-token-permute-and-unpermute"],
        level=1,
    )
    moe_use_legacy_grouped_gemm: bool = option(False, "Both choices build the same GroupedMLP.", inert=True)

    features: FeatureConfig = dataclasses.field(default_factory=FeatureConfig)

    _: dataclasses.KW_ONLY
    config_logger_dir: str = ""
    fine_grained_activation_offloading: bool = option(
        False, "Offload the activations of --offload-modules to the host.", level=2
    )
    offload_modules: list[str] | None = option(
        None, f"The parts to offload, out of {', '.join(_OFFLOAD_MODULES)}.", level=2
    )
    # Megatron's name for the method of context parallelism, or each layer's.
    cp_comm_type: str | list[str] | None = None
    hierarchical_context_parallel_sizes: list[int] | None = None  # under a2a+p2p: the Ulysses degree, then the ring
    # GPTModel's defaults for its arguments of this meaning, which scripts written for Megatron do not pass to it.
    rope_scaling: RopeScaling | None = None
    rotary_seq_len_interpolation_factor: float | None = None
    moe_router_group_score_topk: int | None = option(
        None, "Rank a group of experts by this many of its best scores. Default: top-k / group top-k.", least=1
    )
    multi_latent_attention: bool = option(False, "DeepSeek's attention, with queries, keys and values from latents.")
    mtp_num_layers: int | None = option(None, "Layers after the stack that each predict one token further.", least=0)
    mtp_loss_scaling_factor: float = run_option(0.1, "Weight of the mean of the MTP layers' losses.", least=0)
    mtp_mem_efficient_logits: bool = option(False, "Compute the MTP layers' logits again in backward.", level=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        raise_config_problems([*value_problems(self), *value_problems(self.features)])
        experts = {"--num-layers": self.num_layers, "--num-experts": router_width(self)}
        raise_config_problems(product_problems(EXPERTS_IN_ALL_LAYERS, experts))
        problems = [*self._derive_sizes(), *apply_rules(self), *self._size_problems()]
        problems += [*self._recompute_problems(), *self._moe_problems()]
        problems += settle_activation(self)
        ours = self.our_view()
        problems += delta_net_problems(ours)
        problems += layer_problems(ours)
        problems += shortcut_problems(ours)
        raise_config_problems([*problems, *ours._latent_problems(), *self._unbuilt_problems(), *fp8_problems(ours)])
        warn_of_own_fields(self)
        self._apply_optimization_level()
        self.init_method = self.init_method or init_method_normal(self.init_method_std)
        if self.output_layer_init_method is None:
            self.output_layer_init_method = scaled_init_method_normal(self.init_method_std, self.num_layers)

    def our_view(self: _Config) -> _Config:
        """The config as the standard layers read it: a subclass's `own_fields` are reset to our defaults."""
        kind: type = type(self)
        if not (defaults := own_fields(kind)):
            return self
        view = copy.copy(self)
        vars(view).update(defaults)
        return view

    def _apply_optimization_level(self) -> None:
        level = self.features.optimization_level
        own, added = above_level(self, level), above_level(self.features, level)
        if level < 1:
            self.gradient_accumulation_fusion = False
        if own or added:
            warnings.warn(describe_switched_off(level, [*own.values(), *added.values()]), stacklevel=4)
            vars(self).update({name: off_value(field) for name, field in own.items()})
            self.features = dataclasses.replace(self.features, **{name: off_value(f) for name, f in added.items()})

    def kernels(self) -> Kernels:
        features = self.features
        flagged = [op for op, name in FLAGS.items() if getattr(features if hasattr(features, name) else self, name)]
        level, pads_values = features.optimization_level, features.pad_attention_values
        return choose_kernels(
            self._compute_dtype(), level, flagged, pads_values, features.use_fused_ring_attention_update
        )

    def recomputes(self, module: str) -> bool:
        """Whether selective recompute covers `module`."""
        if module == "moe" and self.moe_layer_recompute:
            return True
        return self.recompute_granularity == "selective" and module in (self.recompute_modules or ["core_attn"])

    def inputs_of_one_pass(self) -> dict[str, Any]:
        """Extra arguments for every layer, made anew for each forward pass of a block and reused by its recompute."""
        return {}

    def is_noop(self, index: int) -> bool:
        return index in (self.features.noop_layers or ())

    def is_moe_layer(self, index: int) -> bool:
        """For a global layer index, from 0. MTP layers have indices from `num_layers`, and are like the last."""
        if index >= self.num_layers:
            index = max(real_layers(self), default=0)
        has_experts = self.num_moe_experts is not None and not self.is_noop(index)
        return has_experts and is_in_moe_pattern(index, self.moe_layer_freq, self.features.first_k_dense_replace)

    @property
    def has_dense_mlps(self) -> bool:
        return self.our_view().moe_shortcut or not all(map(self.is_moe_layer, real_layers(self)))

    def _derive_sizes(self) -> Iterator[str]:
        if self.kv_channels is None:
            heads = ("--num-attention-heads", self.num_attention_heads)
            yield from divisibility_problems("--hidden-size", self.hidden_size, *heads)
            self.kv_channels = self.hidden_size // self.num_attention_heads
        self.num_query_groups = self.num_query_groups or self.num_attention_heads
        self.ffn_hidden_size = self.ffn_hidden_size or 4 * self.hidden_size
        self.moe_ffn_hidden_size = self.moe_ffn_hidden_size or self.ffn_hidden_size
        if self.moe_expert_capacity_factor is not None and self.moe_expert_capacity_factor < 0:
            self.moe_expert_capacity_factor = None
        if self.mtp_loss_scaling_factor is None:  # Megatron's default
            self.mtp_loss_scaling_factor = TransformerConfig.mtp_loss_scaling_factor

    def _latent_problems(self) -> Iterator[str]:
        if self.multi_latent_attention:
            yield "multi_latent_attention needs the fields of an MLATransformerConfig; use that class"
        elif "mla_up_proj" in (self.recompute_modules or ()):
            yield "--recompute-modules mla_up_proj needs --multi-latent-attention; set that, or drop mla_up_proj"

    @property
    def pairs_passes(self) -> bool:
        """Whether a schedule runs forward passes together with backward passes, where its order allows."""
        features = self.features
        is_asked_for = features.moe_fb_overlap or features.overlap_moe_expert_parallel_comm
        return is_asked_for and features.moe_alltoall_overlap_comm

    def stage_placement(self) -> StagePlacement:
        chunks = self.virtual_pipeline_model_parallel_size
        is_v_shaped = self.features.schedules_method == "dualpipev" and chunks == 2
        return stage_placement(self.pipeline_model_parallel_size, chunks, is_v_shaped)

    def layers_by_stage(self, placement: StagePlacement) -> list[range]:
        first, last = self.num_layers_in_first_pipeline_stage, self.num_layers_in_last_pipeline_stage
        return placement.split_layers(self.num_layers, first, last, self.features.num_layer_list)

    def _stage_problems(self) -> Iterator[str]:
        if beyond := [index for index in self.features.noop_layers or () if not 0 <= index < self.num_layers]:
            yield f"--noop-layers has {beyond[0]}; layers count from 0 to {self.num_layers - 1}"
        try:
            self.layers_by_stage(self.stage_placement())
        except ConfigError as error:
            yield from error.problems

    def _size_problems(self) -> Iterator[str]:
        tp = ("--tensor-model-parallel-size", self.tensor_model_parallel_size)
        heads = ("--num-attention-heads", self.num_attention_heads)
        groups = ("--num-query-groups", self.num_query_groups)
        yield from divisibility_problems(*heads, *groups)
        yield from divisibility_problems(*heads, *tp)
        if (degree := ranks_dividing_heads(self, self.context_parallel_size)) > 1:  # Ulysses splits by head
            name = "--context-parallel-size" if degree == self.context_parallel_size else "--ulysses-degree-in-cp"
            for problem in divisibility_problems(*heads, f"{tp[0]} x {name}", tp[1] * degree):
                yield f"{problem}; --context-parallel-algo megatron_cp_algo takes any number of heads"
        yield from self._stage_problems()
        if self.num_query_groups != self.num_attention_heads:
            yield from divisibility_problems(*groups, *tp)
        pattern = self.moe_layer_freq
        if (isinstance(pattern, int) and pattern < 1 and pattern != -1) or (
            isinstance(pattern, list) and (len(pattern) != self.num_layers or set(pattern) - {0, 1})
        ):
            yield f"--moe-layer-freq is {pattern}; give a number above 0, or {self.num_layers} zeros and ones"
        elif self.has_dense_mlps:
            yield from divisibility_problems("--ffn-hidden-size", self.ffn_hidden_size, *tp)
        if self.mtp_num_layers:
            yield from divisibility_problems("with --mtp-num-layers, --hidden-size", self.hidden_size, *tp)
        if shared := self.moe_shared_expert_intermediate_size:
            yield from divisibility_problems("--moe-shared-expert-intermediate-size", shared, *tp)

    def _recompute_problems(self) -> Iterator[str]:
        if unknown := set(self.recompute_modules or ()).difference(_RECOMPUTE_MODULES):
            yield f"--recompute-modules has {', '.join(sorted(unknown))}; choose among {', '.join(_RECOMPUTE_MODULES)}"
        if unknown := set(self.offload_modules or ()).difference(_OFFLOAD_MODULES):
            yield f"--offload-modules has {', '.join(sorted(unknown))}; choose among {', '.join(_OFFLOAD_MODULES)}"
        if (self.recompute_granularity, self.recompute_method, self.recompute_num_layers) == ("full", "uniform", 0):
            yield "--recompute-method uniform needs a --recompute-num-layers of 1 or more"

    def _moe_problems(self) -> Iterator[str]:
        if self.num_moe_experts is None:
            return
        experts, topk = ("--num-experts", self.num_moe_experts), self.moe_router_topk
        ep, etp = self.expert_model_parallel_size, self.expert_tensor_parallel_size or 1
        if self.features.moe_tp_extend_ep:
            ranks = self.tensor_model_parallel_size * ep
            yield from divisibility_problems(*experts, "the TP x EP ranks of --moe-tp-extend-ep,", ranks)
        else:
            yield from divisibility_problems(*experts, "--expert-model-parallel-size", ep)
            width = ("--moe-ffn-hidden-size", self.moe_ffn_hidden_size)
            yield from divisibility_problems(*width, "--expert-tensor-parallel-size", etp)
        if (factor := self.moe_expert_capacity_factor) is not None and not factor > 0:
            yield f"--moe-expert-capacity-factor {factor} would drop every token; use more than 0, or leave it out"
        if topk > router_width(self):
            zeros = f" and --num-zero-experts {count} together" if (count := zero_expert_count(self)) else ""
            yield f"--moe-router-topk {topk} is more than --num-experts {self.num_moe_experts}{zeros}; lower it"
        groups, chosen = self.moe_router_num_groups, self.moe_router_group_topk
        if groups and chosen:
            yield from divisibility_problems(*experts, "--moe-router-num-groups", groups)
            most = groups if self.moe_router_group_score_topk else min(groups, topk)  # the default is topk // chosen
            if chosen > most or topk > chosen * (self.num_moe_experts // groups):
                yield (
                    f"--moe-router-group-topk {chosen} does not fit: keep it within --moe-router-num-groups {groups} "
                    f"and --moe-router-topk {topk}, and that many groups must hold at least {topk} experts"
                )
            if (self.moe_router_group_score_topk or 0) > (size := self.num_moe_experts // groups):
                yield f"--moe-router-group-score-topk is more than the {size} experts of a group; lower it"


@dataclasses.dataclass(kw_only=True)
class LatentOptions(SparseOptions):
    """What MindSpeed and Hugging Face add to latent attention."""

    mla_rope_interleave: bool = option(True, "MLA's RoPE pairs channel j with j + r/2, instead of its neighbour.")
    mla_norm_epsilon: float | None = option(
        None, "The epsilon of the latents' norms. Default: --norm-epsilon.", above=0
    )
    enable_mla_scale_q_lora: bool = option(False, "Multiply the query latent by sqrt(hidden size / its width).")
    enable_mla_scale_kv_lora: bool = option(
        False, "Multiply the key and value latent by sqrt(hidden size / its width)."
    )
    mla_mm_split: bool = run_option(False, "Hold each up-projection as two matrices. Checkpoints are the same.")
    recompute_mla_up_proj: bool = option(False, "Keep only the latents; expand and attend again in backward.", level=2)


@dataclasses.dataclass
class MLATransformerConfig(TransformerConfig, LatentOptions):
    """With Megatron's defaults, which are not those of the flags. RoPE is set here, and not by the model.

    Scores are scaled by yarn_gain(rotary_scaling_factor, mscale)^2 / sqrt(a query's width), or by `softmax_scale`.
    """

    multi_latent_attention: bool = option(True, "Whether the standard specs build latent attention.")
    normalization: Literal["LayerNorm", "RMSNorm"] = option("RMSNorm", "The kind of every norm.")
    q_lora_rank: int | None = option(512, "Width of the query latent; None projects queries directly.", least=1)
    kv_lora_rank: int = option(512, "Width of the key and value latent.", least=1)
    qk_head_dim: int = option(128, "Channels of a query or key head that RoPE does not rotate.", least=0)
    qk_pos_emb_head_dim: int = option(64, "Channels of a query or key head that RoPE rotates.", least=2)
    v_head_dim: int = option(128, "Channels of a value head.", least=1)
    rope_type: Literal["rope", "yarn"] = option("yarn", "Plain RoPE, or YaRN.")
    rotary_base: float = option(10000, "RoPE frequency j is base^(-2j/r).", above=1)
    rotary_percent: float = 1.0
    rotary_scaling_factor: float = option(40, "Divides YaRN's slow frequencies.", above=0)
    max_position_embeddings: int = option(4096, "The longest sequence before that scaling.", least=1)
    beta_fast: float = option(32, "YaRN keeps frequencies of at least this many cycles in that length.", above=0)
    beta_slow: float = option(1, "YaRN fully scales frequencies of at most this many cycles.", above=0)
    mscale: float = option(0.707, "Cos and sin are multiplied by 1 + 0.1 x this x ln(factor).")
    mscale_all_dim: float = option(0.707, "Cos and sin are divided by 1 + 0.1 x this x ln(factor).", least=0)

    def __post_init__(self) -> None:
        if self.multi_latent_attention:
            self.kv_channels = self.kv_channels or self.v_head_dim  # unused, so the heads need not divide the width
        super().__post_init__()

    def recomputes(self, module: str) -> bool:
        return (module == "mla_up_proj" and self.recompute_mla_up_proj) or super().recomputes(module)

    def inputs_of_one_pass(self) -> dict[str, Any]:
        return {"key_choices": {}} if self.our_view().enable_dsa_indexer else {}

    def _latent_problems(self) -> Iterator[str]:
        yield from sparse_problems(self)
        if not self.multi_latent_attention:
            return
        if self.qk_pos_emb_head_dim % 2:
            yield f"--qk-pos-emb-head-dim is {self.qk_pos_emb_head_dim}; RoPE rotates pairs, so make it even"
        if self.rotary_percent != 1:
            yield "--rotary-percent is not for --multi-latent-attention; set --qk-pos-emb-head-dim instead"
        if self.num_query_groups != self.num_attention_heads:
            yield "--multi-latent-attention gives each head its own key and value; drop --group-query-attention"
        if self.add_qkv_bias:
            yield "--multi-latent-attention has no bias in its queries, keys and values; drop --add-qkv-bias"
        if self.enable_mla_scale_q_lora and self.q_lora_rank is None:
            yield "--enable-mla-scale-q-lora needs --q-lora-rank; set that too"
