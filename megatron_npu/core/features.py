"""What we add to Megatron's TransformerConfig, and the one table of rules between settings."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

from megatron_npu.errors import ConfigError
from megatron_npu.options import option, run_option
from megatron_npu.rules import Condition, Excludes, Implies, Requires, Rule, above, equals, given

BalancingType = Literal["aux_loss", "seq_aux_loss", "none", "pai_megatron_aux_loss", "softmax_topk"]
# MindSpeed-LLM's two balancing types also say how tokens are routed.
ROUTING_OF_TYPE: dict[str, dict[str, Any]] = {
    "softmax_topk": {"moe_router_pre_softmax": True},
    "pai_megatron_aux_loss": {
        "moe_router_pre_softmax": True,
        "norm_topk_prob": False,
        "moe_router_num_groups": None,
        "moe_router_group_topk": None,
        "moe_router_topk_scaling_factor": None,
    },
}


# The names in --swap-modules, with MindSpeed's older ones, and the parts of a layer that they mean.
SWAP_MODULES = {
    **dict.fromkeys(("input_layernorm", "input_norm"), "attn_norm"),
    "self_attention": "self_attention",
    **dict.fromkeys(("pre_mlp_layernorm", "post_attention_norm"), "mlp_norm"),
    "mlp": "feed_forward",
}


def swapped_modules(options: Any) -> list[str]:
    """The names in --swap-modules, which commas or spaces separate."""
    given = options.swap_modules or "self_attention"
    return (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()


def whole_numbers(text: str) -> tuple[int, ...]:
    """Parse a list such as `0,7`."""
    if not all(word.strip().isdecimal() for word in text.split(",")):
        raise ConfigError(f"{text!r} is not a list of whole numbers; write one such as 0,7")
    return tuple(map(int, text.split(",")))


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    """The value of `TransformerConfig.features`. The TransformerConfig checks `RULES` when it is built."""

    optimization_level: Literal[0, 1, 2] = run_option(
        2, "0: plain ops. 1: fused ops. 2: overlap and memory savers too. The result is the same."
    )
    gemm_gradient_accumulation_fusion: bool = option(
        False, "Add the experts' weight gradients straight into the fp32 main_grad.", level=1
    )
    use_flash_attn: bool = option(False, "Ascend's fused attention; on a GPU, one call for packed documents.", level=1)
    pad_attention_values: bool = option(
        False, "For a CANN whose fused attention refuses unequal head sizes: pad the values with zeros.", level=1
    )
    use_fused_rmsnorm: bool = option(
        False, "Fuse RMSNorm and the residual's sum: Ascend's kernel, or Triton's on a GPU.", level=1
    )
    use_fused_swiglu: bool = option(False, "Fuse SwiGLU: Ascend's kernel, or Triton's on a GPU.", level=1)
    use_fused_rotary_pos_emb: bool = option(
        False, "Fuse RoPE: Ascend's kernel, or on a GPU Triton's, with the QKV split and the QK norm.", level=1
    )
    use_ascend_mc2: bool = option(False, "Fuse the dense TP linears' matmuls with their collectives.", level=2)
    moe_alltoall_overlap_comm: bool = option(False, "Hide the MoE all-to-all behind the experts' compute.", level=2)
    moe_overlap_groups: int | None = option(
        None,
        "Groups into which --moe-alltoall-overlap-comm splits a layer's tokens. Default: from the message size.",
        least=1,
        level=2,
    )
    moe_zero_memory: Literal["disable", "level0", "level1"] = option(
        "disable",
        "The experts save only fc1's output (level0) or nothing (level1), and backward recomputes the rest.",
        level=2,
    )
    moe_zero_memory_num_layers: int | None = option(
        None,
        "With --moe-zero-memory level1: how many of a rank's layers use it, the rest level0. Default: all.",
        least=0,
        level=2,
    )
    recompute_activation_function: bool = option(False, "Compute the MLP's activation again in backward.", level=2)
    recompute_activation_function_num_layers: int | None = option(
        None,
        "Recompute the activation in only this many layers, after those of --recompute-num-layers. Default: all.",
        least=0,
        level=2,
    )
    recompute_norm: bool = option(False, "Compute the outputs of a layer's two norms again in backward.", level=2)
    recompute_norm_num_layers: int | None = option(
        None,
        "Recompute the norms in only this many layers, after those of --recompute-num-layers. Default: all.",
        least=0,
        level=2,
    )
    enable_recompute_layers_per_pp_rank: bool = run_option(
        False, "The --recompute-*num-layers flags count a pipeline rank's layers, not each virtual stage's."
    )
    recompute_in_advance: bool = option(False, "A pipeline stage recomputes while it waits for a gradient.", level=2)
    recompute_in_bubble: bool = option(
        False,
        "Recompute enough forward passes that a rank holds the activations of at most PP x virtual stages.",
        level=2,
    )
    swap_attention: bool = option(
        False, "Keep attention's activations on the host, and recompute the MLPs of --recompute-num-layers.", level=2
    )
    swap_modules: list[str] | None = option(
        None, f"What --swap-attention offloads: any of {', '.join(SWAP_MODULES)}. Default: self_attention.", level=2
    )
    swap_layer_input: bool = option(False, "Under full recompute, keep the layers' inputs on the host.", level=2)
    mla_swap_core_attn_out: bool = option(False, "Keep the output of latent attention on the host.", level=2)
    offload_min_bytes: int = run_option(512 * 1024, "Activations of fewer bytes are never offloaded.", least=0)
    moe_tp_extend_ep: bool = run_option(False, "Spread whole experts over TP x EP ranks, instead of splitting them.")
    n_shared_experts: int | None = option(
        None, "The shared expert's width, as a multiple of a routed expert's.", least=0
    )
    shared_expert_gate: bool = option(False, "Multiply the shared expert's output by a learned sigmoid gate.")
    first_k_dense_replace: int | None = option(
        None, "Make this many first layers dense, whatever --moe-layer-freq says."
    )
    norm_topk_prob: bool = option(
        False, "Divide a token's chosen weights by their sum. The flag applies under aux_loss and softmax_topk."
    )
    seq_aux: bool = run_option(
        False, "With balancing type none: a balance loss per sequence, on scores that include the expert bias."
    )
    fix_router: bool = run_option(False, "For benchmarks: a rank's token t goes to experts (t * topk + j) % experts.")
    moe_fb_overlap: bool = option(False, "Both --overlap-moe-expert-parallel-comm and --delay-wgrad-compute.", level=2)
    overlap_moe_expert_parallel_comm: bool = option(
        False, "Pair forward with backward passes, so that each hides the other's MoE all-to-alls.", level=2
    )
    delay_wgrad_compute: bool = option(
        False, "In paired passes, defer weight gradients to overlap them with an all-to-all.", level=2
    )
    loss_compute_mode: Literal["default", "chunk"] = option(
        "default", "chunk: keep no logits, and compute them again in backward.", level=2
    )
    loss_chunk_size: int = run_option(1024, "Tokens at a time under --loss-compute-mode chunk.", least=1)

    use_multiparameter_pipeline_model_parallel: bool = run_option(False, "Stages pass a list of tensors, not just one.")
    # That list: {"shape": ..., "dtype": ...} or None for each entry. Without it, shapes are learnt from what is sent.
    pipeline_tensor_shapes: Sequence[dict[str, Any] | None] | None = None
    num_layer_list: Sequence[int] | None = run_option(None, "Layers per stage, such as 1,3,3,1.", parse=whole_numbers)
    schedules_method: Literal["dualpipev"] | None = run_option(None, "DualPipeV, with two stages on each rank.")
    dualpipev_dw_detach: bool = run_option(
        False, "Defer the weight gradients of DualPipeV's last passes too: less idle time, for more memory."
    )
    noop_layers: Collection[int] | None = option(
        None, "Layers, from 0, that count in --num-layers but do nothing, such as 0,7.", parse=whole_numbers
    )
    context_parallel_algo: Literal["ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo", "kvallgather_cp_algo"] = (
        run_option("ulysses_cp_algo", "How attention spans the ranks: Ulysses, a ring, both, or an all-gather.")
    )
    ulysses_degree_in_cp: int | None = run_option(None, "Adjacent ranks that exchange heads under hybrid_cp_algo.")
    cp_window_size: int = run_option(1, "Cut the ring into inner rings of this many ranks, such as a node's.")
    use_cp_send_recv_overlap: bool = run_option(False, "Make each hop of the ring a send and a receive, side by side.")
    use_fused_ring_attention_update: bool = option(False, "Merge blocks of attention in Ascend's kernel.", level=1)
    fix_sub_seq_length: int = run_option(-1, "For timing: attention sees documents of this length, whatever the data.")

    optimizer_selection: Literal["fused_adamw", "fused_torch_adamw", "fused_ema_adamw"] = run_option(
        "fused_adamw", "The AdamW of --optimizer adam; the last also keeps a moving average of the weights."
    )
    ema_decay: float = run_option(0.9999, "The largest decay of the weights' moving average.", least=0, most=1)
    reuse_fp32_param: bool = option(
        False, "Save memory by storing each fp32 master as its difference from the bf16 weight.", level=2
    )
    swap_optimizer: bool = option(False, "Keep the optimizer's state on the host between steps.", level=2)
    swap_optimizer_times: int = run_option(
        16, "--swap-optimizer copies the state in this many pieces; 0 copies all at once.", least=0
    )
    o2_gradient: bool = run_option(
        False, "Accumulate and reduce gradients in bf16.", flags=["--o2-gradient", "--grad-reduce-in-bf16"]
    )
    o2_optimizer: bool = run_option(False, "Keep Adam's moments and Muon's momentum in bf16 between steps.")

    moe_permutation_async_comm: bool = option(False, "The dispatchers' transfers are always asynchronous.", inert=True)
    moe_allgather_overlap_comm: bool = option(False, "Only the all-to-all dispatchers overlap.", inert=True)

    use_fused_lightning_indexer: bool = option(False, "Choose sparse attention's keys in Ascend's kernel.", level=1)
    use_sparse_flash_attn: bool = option(False, "Attend to the chosen keys in Ascend's kernel.", level=1)
    use_fused_lightning_indexer_loss: bool = option(False, "Compute the indexer's loss in Ascend's kernel.", level=1)

    @property
    def fuses_ops(self) -> bool:
        return self.optimization_level >= 1

    def __post_init__(self) -> None:
        for name in ("num_layer_list", "noop_layers"):  # MindSpeed's programs give these as text
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, whole_numbers(text))


def features_of(config: Any) -> FeatureConfig:
    """The defaults for a bare ModelParallelConfig, which has no features."""
    return getattr(config, "features", None) or FeatureConfig()


class _Derived(int):
    """A value that a rule filled in, and may fill in again when the config is copied and changed."""


def _counts_shared_experts(config: Any) -> bool:
    count = config.features.n_shared_experts
    return bool(count) and not isinstance(count, _Derived)


_MOE = given("num_moe_experts", "--num-experts")
_GROUPED = given("moe_grouped_gemm")
_ALLTOALL = equals("moe_token_dispatcher_type", "alltoall")
_ALLTOALL_SEQ = equals("moe_token_dispatcher_type", "alltoall_seq")
_OVERLAP = given("moe_alltoall_overlap_comm")
_GATHER_OVERLAP = given("moe_allgather_overlap_comm")
_ASYNC = given("moe_permutation_async_comm")
_EXTEND = given("moe_tp_extend_ep")
_MC2 = given("use_ascend_mc2")
_TP = above("tensor_model_parallel_size", 1)
_EP = above("expert_model_parallel_size", 1)
_CAPACITY = given("moe_expert_capacity_factor")
_ZERO_MEMORY = equals("moe_zero_memory", "level0", "level1")
_MULTIPARAMETER = given("use_multiparameter_pipeline_model_parallel")
_REUSE = given("reuse_fp32_param")
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"
_SHARED = given(_SHARED_WIDTH, "a shared expert (--moe-shared-expert-intermediate-size or --n-shared-experts)")
_SHARED_COUNT = Condition("--n-shared-experts", _counts_shared_experts)
_BALANCING = "moe_router_load_balancing_type"
_O2_GRADIENT = given("o2_gradient")
PAIRING_FLAGS = ("moe_fb_overlap", "overlap_moe_expert_parallel_comm")
CAN_OVERLAP = Condition(
    "EP above 1, --moe-grouped-gemm and the alltoall dispatcher, and neither --moe-tp-extend-ep nor --use-ascend-mc2",
    lambda c: (_EP & _GROUPED & _ALLTOALL).holds(c) and not (_EXTEND | _MC2).holds(c),
)


def _routing_rules() -> Iterator[Rule]:
    for kind, settings in ROUTING_OF_TYPE.items():
        yield Requires(equals(_BALANCING, kind), equals("moe_router_score_function", "softmax"))
        for name, value in settings.items():
            yield Implies(equals(_BALANCING, kind), name, _constant(value))


def _constant(value: object) -> Callable[[Any], object]:
    return lambda config: value


# In order: an `Implies` comes before the rules that read what it sets.
RULES: tuple[Rule, ...] = (
    *_routing_rules(),
    *(
        Implies(Condition(flag.text, (flag & CAN_OVERLAP).holds), "moe_alltoall_overlap_comm", _constant(True), True)
        for flag in map(given, PAIRING_FLAGS)
    ),
    Implies(
        Condition("--n-shared-experts", lambda c: _counts_shared_experts(c) and not _SHARED.holds(c)),
        _SHARED_WIDTH,
        lambda c: c.features.n_shared_experts * c.moe_ffn_hidden_size,
    ),
    Requires(
        _SHARED_COUNT,
        Condition(
            "a --moe-shared-expert-intermediate-size of that many times --moe-ffn-hidden-size, or none",
            lambda c: getattr(c, _SHARED_WIDTH) == c.features.n_shared_experts * c.moe_ffn_hidden_size,
        ),
    ),
    Implies(
        (_OVERLAP | _GATHER_OVERLAP) & _SHARED & Condition("no count", lambda c: not _counts_shared_experts(c)),
        "n_shared_experts",
        lambda c: _Derived(getattr(c, _SHARED_WIDTH) // c.moe_ffn_hidden_size),
    ),
    Implies(_OVERLAP & _ALLTOALL & _SHARED, "moe_shared_expert_overlap", lambda c: True, warn=True),
    Requires(given("moe_shared_expert_overlap") & _SHARED, _ALLTOALL),
    Requires(given("shared_expert_gate"), _SHARED),
    Requires(_SHARED, _MOE),
    Requires(given("gemm_gradient_accumulation_fusion"), _GROUPED),
    Requires(_OVERLAP, _GROUPED),
    Requires(_OVERLAP, equals("moe_token_dispatcher_type", "alltoall", "alltoall_seq")),
    Requires(_OVERLAP, _EP),
    Excludes(_OVERLAP, _MC2),
    Excludes(_OVERLAP & _ALLTOALL, _EXTEND),
    Requires(_OVERLAP & _ALLTOALL_SEQ, _ASYNC),
    Requires(_OVERLAP & _ALLTOALL_SEQ & _TP, _EXTEND),
    Requires(given("moe_overlap_groups"), _OVERLAP),
    Requires(_GATHER_OVERLAP, _GROUPED),
    Requires(_GATHER_OVERLAP, equals("moe_token_dispatcher_type", "allgather")),
    Requires(_GATHER_OVERLAP, _ASYNC),
    Excludes(_GATHER_OVERLAP, _MC2),
    Requires(_EXTEND, _ASYNC),
    Requires(_EXTEND, _GROUPED),
    Excludes(_EXTEND, _CAPACITY),
    Requires(_ZERO_MEMORY, _OVERLAP),
    Requires(given("moe_zero_memory_num_layers"), _ZERO_MEMORY),
    Requires(
        given("moe_zero_memory_num_layers"),
        Condition(
            "at least that many layers on each pipeline stage",
            lambda c: c.features.moe_zero_memory_num_layers <= c.num_layers // c.pipeline_model_parallel_size,
        ),
    ),
    Requires(_MC2, _TP),
    Requires(_MC2, given("sequence_parallel")),
    Requires(
        _MOE & given("moe_apply_probs_on_input"), Condition("--disable-bias-linear", lambda c: not c.add_bias_linear)
    ),
    Requires(_EP, _MOE),
    Excludes(_EP, given("fp16")),
    Excludes(given("bf16"), given("fp16")),
    Requires(
        _ALLTOALL_SEQ,
        Condition(
            "an --expert-tensor-parallel-size equal to --tensor-model-parallel-size",
            lambda c: c.expert_tensor_parallel_size == c.tensor_model_parallel_size,
        ),
    ),
    # The bias is added to scores, and a softmax after the top-k has none to add it to.
    Requires(
        given("moe_router_enable_expert_bias"),
        equals("moe_router_score_function", "sigmoid") | given("moe_router_pre_softmax"),
    ),
    # The softmax of one logit is 1, which would leave the router without a gradient.
    Requires(
        _MOE & equals("moe_router_topk", 1) & equals("moe_router_score_function", "softmax"),
        given("moe_router_pre_softmax"),
    ),
    Requires(given("moe_apply_probs_on_input"), equals("moe_router_topk", 1)),
    Requires(given("moe_router_group_topk"), given("moe_router_num_groups")),
    Requires(given("moe_pad_expert_input_to_capacity"), _CAPACITY),
    Implies(_MULTIPARAMETER, "deallocate_pipeline_outputs", lambda c: False),
    Requires(given("pipeline_tensor_shapes", "pipeline_tensor_shapes"), _MULTIPARAMETER),
    Excludes(given("variable_seq_lengths") & _MOE, equals("moe_token_dispatcher_type", "allgather", "alltoall_seq")),
    Requires(_O2_GRADIENT, given("bf16")),
    # Both fusions add into fp32.
    Implies(_O2_GRADIENT, "gradient_accumulation_fusion", lambda c: False),
    Implies(_O2_GRADIENT, "gemm_gradient_accumulation_fusion", lambda c: False),
    Requires(_REUSE, given("bf16")),
    Excludes(_REUSE, equals("optimizer_selection", "fused_ema_adamw")),
    Excludes(_REUSE, given("swap_optimizer")),
    Requires(given("recompute_modules"), given("recompute_granularity", "--recompute-granularity selective")),
    Requires(given("offload_modules"), given("fine_grained_activation_offloading")),
    Requires(given("fine_grained_activation_offloading"), given("offload_modules")),
    Requires(equals("recompute_granularity", "full"), given("recompute_method")),
    Requires(equals("recompute_granularity", "full"), given("recompute_num_layers")),
)


def apply_rules(config: Any) -> Iterator[str]:
    """Fill in what a TransformerConfig implies, and yield a sentence for each rule that it breaks."""
    for rule in RULES:
        yield from rule.check(config)
