"""The summary that a run prints before its first step."""

import math

import torch

from megatron_npu import __version__
from megatron_npu.core import device, parallel_state
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.lora import lora_config_of
from megatron_npu.core.ops import triton
from megatron_npu.core.ops.kernels import FLAGS, choose_kernels
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel.fp8 import linear_kernels
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.fp8 import describe_fp8
from megatron_npu.core.transformer.shortcut_options import router_width
from megatron_npu.options import flag_of_name, flags_of, options_of
from megatron_npu.training.arguments import OPTION_GROUPS, inert_flags
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.tasks.dpo import PreferenceTask
from megatron_npu.training.tasks.records import RecordTask
from megatron_npu.training.tasks.task import Task

_SWITCHES = (
    *("sequence_parallel", "moe_grouped_gemm", "moe_shared_expert_overlap", "moe_layer_recompute"),
    *("recompute_granularity", "overlap_grad_reduce"),
)


def _count_parameters(engine: MegatronEngine) -> tuple[int, int, int]:
    """The counts of the whole model without its adapters, of its routed experts, and of the adapters."""
    counts, has_adapters = [0, 0, 0], lora_config_of(engine.model) is not None
    for param in (param for chunk in engine.model for param in chunk.parameters()):
        if not any((sharding := sharding_of(param)).replica_id):
            kind = 2 if has_adapters and param.requires_grad else sharding.is_expert
            counts[kind] += sum(math.prod(box.shape) for box in sharding.boxes)
    totals = collectives.all_reduce(device.to_device(torch.tensor(counts)), collectives.world()).wait().tolist()
    return totals[0] + totals[1], totals[1], totals[2]


def _describe_task(task: Task) -> str:
    if not isinstance(task, PreferenceTask):
        return "SFT, on the records' answers" if type(task) is RecordTask else type(task).__name__
    return f"{task.describe()}; the reference's scores are stored, so no second model is held"


def _active_features(engine: MegatronEngine) -> list[str]:
    names = {*_SWITCHES, *(field.name for field, spec in options_of(FeatureConfig) if not spec.inert)}
    fields = {field.name: field for field, _ in options_of(*OPTION_GROUPS) if field.name in names}
    given = [(field, value) for name, field in fields.items() if (value := getattr(engine.args, name)) != field.default]
    return [flags_of(field)[0] + ("" if isinstance(value, bool) else f" {value}") for field, value in given]


def _kernels(engine: MegatronEngine) -> list[tuple[str, str]]:
    """The kernel of each op that the model has, and the flags that choose none on this device."""
    args, chosen = engine.args, engine.config.kernels()
    names = chosen.names() | {"adamw": engine.optimizer.adamw.name}
    names |= {
        "dense": linear_kernels(engine.config).dense.name,
        "grouped": linear_kernels(engine.config, True).grouped.name,
    }
    is_used = {
        "rms_norm": args.normalization == "RMSNorm",
        "rotary": args.position_embedding_type == "rope" or args.multi_latent_attention,
        "attention": not args.enable_dsa_indexer,
        **dict.fromkeys(("key_choice", "sparse_attention", "indexer_loss"), args.enable_dsa_indexer),
        "swiglu": Activation.of(engine.config).formula.gate_shape,
        "permutation": args.num_moe_experts,
        "grouped": args.num_moe_experts and args.moe_grouped_gemm,
        "adamw": args.optimizer != "sgd",
    }
    lines = [f"{op}: {name}" for op, name in names.items() if is_used.get(op, True)]
    unflagged = choose_kernels(args.params_dtype, flagged=()).names()
    idle = [flag_of_name(flag) for op, flag in FLAGS.items() if getattr(args, flag) and names[op] == unflagged[op]]
    if args.use_fused_ring_attention_update and "ring_attention_update" not in names["attention"]:
        idle.append("--use-fused-ring-attention-update")
    if idle:
        lines.append(f"no other kernel here for {' '.join(idle)}")
    return [("kernels" if index == 0 else "", line) for index, line in enumerate(lines)]


def _precision(engine: MegatronEngine) -> str:
    args = engine.args
    weights = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    if weights != "fp32":
        weights += f", with {'bf16 gradients and fp32' if args.o2_gradient else 'fp32 gradients and'} master weights"
    return weights + ("; bf16 moments" if args.o2_optimizer else "")


def describe_run(engine: MegatronEngine) -> str:
    """Every rank must call this."""
    args, layout = engine.args, parallel_state.get_topology()
    total, in_experts, in_adapters = _count_parameters(engine)
    model = f"{args.num_layers} layers, hidden {args.hidden_size}, vocabulary {args.padded_vocab_size}, "
    model += f"{total:,} parameters"
    sizes = f"TP={layout.tp} PP={layout.pp} CP={layout.cp} DP={layout.dp}"
    if args.num_moe_experts:
        active = total - in_experts + in_experts * args.moe_router_topk // router_width(engine.config)
        model += f" ({active:,} active); top-{args.moe_router_topk} of {args.num_moe_experts} experts"
        model += f" and {zeros} zero experts" if (zeros := engine.config.our_view().num_zero_experts) else ""
        sizes += f" EP={layout.ep} expert-TP={layout.etp} expert-DP={layout.edp}"
        sizes += f"; {args.moe_token_dispatcher_type} dispatcher"
    per_sample = engine.task.rows_per_sample if engine.task else 1
    batch = f"{args.global_batch_size} x {f'{per_sample} rows x ' * (per_sample > 1)}"
    pieces = f"{args.num_microbatches} micro-batch{'es' * (args.num_microbatches != 1)}"
    batch += f"{'up to ' * bool(engine.task)}{args.seq_length} tokens, in {pieces} per rank"
    notices = [*args.notices, device.unused_npu_notice(), triton.unused_notice()]
    rows = [
        ("device", f"{layout.world_size} x {device.describe()}"),
        ("layout", sizes + "; DualPipeV" * bool(args.schedules_method)),
        ("model", model),
        *([("LoRA", lora.describe(in_adapters))] if (lora := lora_config_of(engine.model)) else []),
        *([("task", _describe_task(engine.task))] if engine.task else []),
        ("precision", _precision(engine)),
        *([("FP8", describe_fp8(engine.config))] if engine.config.fp8 else []),
        ("batch", batch),
        ("features", " ".join(_active_features(engine)) or "none"),
        *_kernels(engine),
        *([("no effect", " ".join(inert))] if (inert := inert_flags(args)) else []),
        *(("warning", notice) for notice in notices if notice),
    ]
    heading = f"megatron_npu {__version__} on torch {torch.__version__}"
    return heading + "".join(f"\n  {name and name + ':':<11}{text}" for name, text in rows)
