"""A plan as JSON, and that JSON as text."""

import dataclasses
from typing import Any

from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.core.transformer.shortcut_options import router_width
from megatron_npu.tools.plan.planning import Plan
from megatron_npu.tools.plan.stages import Stage, bubble

GIB = 2**30
_GROUP_NAMES = {"etp": "expert-TP", "edp": "expert-DP", "embedding": "embedding"}
_ON_HOST = ("optimizer_on_host", "activations_on_host")
_MEMORY = ("weights", "quantized_weights", "gradients", "optimizer", "activations", "peak", "hccl_buffer", *_ON_HOST)


def _stage_entry(stage: Stage, plan: Plan) -> dict[str, Any]:
    held = stage.holdings
    sizes = {**dataclasses.asdict(held), "activations": stage.activations, "peak": stage.peak}
    sizes["activations_on_host"] = stage.activations_on_host
    sizes["hccl_buffer"] = sum(stage.buffers.values())
    return {
        "layers": [index for chunk in stage.layers for index in chunk if not plan.config.is_noop(index)],
        "parameters_per_rank": held.dense_parameters + held.expert_parameters,
        "passes_in_flight": stage.in_flight,
        **{f"{name}_bytes": sizes[name] for name in _MEMORY},
        "flops": stage.flops,
        "recomputed_flops": stage.recomputed_flops,
        "sent_bytes": stage.sent,
        **({"muon_flops": held.muon.flops, "muon_share": held.muon.flops / stage.flops} if held.muon.flops else {}),
        "hccl_buffers": stage.buffers,
    }


def _parameters(plan: Plan, is_mtp: bool = False, expert_share: float = 1) -> int:
    """Multi-token prediction is counted apart, since published counts leave it out. So are adapters."""
    own = (x for name, x in plan.weights.items() if name.startswith("mtp.") == is_mtp and not is_factor(name))
    return round(sum(weight.elements * (expert_share if weight.is_expert else 1) for weight in own))


def describe_plan(plan: Plan) -> dict[str, Any]:
    active_share = plan.config.moe_router_topk / (router_width(plan.config) or 1)
    return {
        "world_size": plan.layout.world_size,
        "layout": {axis: getattr(plan.layout, axis) for axis in ("tp", "pp", "cp", "dp", "ep", "etp", "edp")},
        "virtual_stages": plan.schedule.chunks,
        "schedule": "dualpipev" if plan.args.schedules_method else "1f1b",
        "microbatches": plan.schedule.microbatches,
        "vocabulary": plan.args.padded_vocab_size,
        "parameters": _parameters(plan),
        "active_parameters": _parameters(plan, expert_share=active_share),
        "mtp_parameters": _parameters(plan, is_mtp=True),
        "adapter_parameters": sum(weight.elements for name, weight in plan.weights.items() if is_factor(name)),
        "peak_bytes_per_rank": max(stage.peak for stage in plan.stages),
        "needed_bytes_per_rank": max(stage.needed for stage in plan.stages),
        "bubble": bubble(plan.schedule),
        "stages": [_stage_entry(stage, plan) for stage in plan.stages],
        "ignored_flags": plan.ignored_flags,
        "warnings": plan.warnings,
        "assumptions": plan.assumptions,
    }


def size_text(count: float) -> str:
    unit, name = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{count / unit:.1f} {name}" if count else "-"


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return ",".join(runs if len(runs) <= 4 else [*runs[:2], "...", runs[-1]]) or "none"


def _table(title: str, rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", title, *("".join(f"{cell:>{w + 2}}" for cell, w in zip(row, widths, strict=True)) for row in rows)]


def group_name(group: str) -> str:
    return _GROUP_NAMES.get(group, group.upper())


def _stage_tables(stages: list[dict[str, Any]]) -> list[str]:
    kinds = [name for name in _MEMORY if any(stage[f"{name}_bytes"] for stage in stages)]
    groups = [group for group in stages[0]["sent_bytes"] if any(stage["sent_bytes"][group] for stage in stages)]
    memory = [
        ["stage", "layers", "in flight", *(name.replace("_", " ").replace("hccl buffer", "HCCL") for name in kinds)]
    ]
    traffic = [["stage", *map(group_name, groups)]]
    for rank, stage in enumerate(stages):
        sizes = (size_text(stage[f"{name}_bytes"]) for name in kinds)
        memory.append([str(rank), _ranges(stage["layers"]), str(stage["passes_in_flight"]), *sizes])
        traffic.append([str(rank), *(size_text(stage["sent_bytes"][group]) for group in groups)])
    return _table("Memory of a rank", memory) + (_table("Sent by a rank in a step", traffic) if groups else [])


def as_text(report: dict[str, Any]) -> str:
    sizes = " ".join(f"{group_name(axis)}={size}" for axis, size in report["layout"].items())
    model = f"{report['parameters']:,} parameters, {report['active_parameters']:,} active"
    model += f"; {report['mtp_parameters']:,} more for MTP" if report["mtp_parameters"] else ""
    model += f"; {report['adapter_parameters']:,} more in adapters" if report["adapter_parameters"] else ""
    chunks = f", {report['virtual_stages']} virtual stages" if report["virtual_stages"] > 1 else ""
    chunks = ", DualPipeV" if report["schedule"] == "dualpipev" else chunks
    flops, recomputed = (sum(stage[key] for stage in report["stages"]) for key in ("flops", "recomputed_flops"))
    added = f"; recompute adds {recomputed / (flops - recomputed):.1%} to the FLOPs" if recomputed else ""
    peak = f"{size_text(report['peak_bytes_per_rank'])} of tensors on the fullest rank"
    if report["needed_bytes_per_rank"] > report["peak_bytes_per_rank"]:
        peak += f", {size_text(report['needed_bytes_per_rank'])} with HCCL's buffers"
    if "fits" in report:
        peak += f"; {'fits' if report['fits'] else 'does NOT fit'} {size_text(report['device_memory_bytes'])}"
    muon = max(stage.get("muon_share", 0) for stage in report["stages"])
    rows = [
        ("layout", f"{report['world_size']} ranks: {sizes}"),
        ("model", f"{model}; vocabulary {report['vocabulary']}"),
        ("step", f"{report['microbatches']} micro-batches{chunks}; bubble {report['bubble']:.1%}{added}"),
        *([("Muon", f"its iterations are up to {muon:.1%} of a stage's arithmetic")] if muon else []),
        ("peak", peak),
        *([("no effect", " ".join(report["ignored_flags"]))] if report["ignored_flags"] else []),
        *(("warning", text) for text in report["warnings"]),
        *(("assumed", text) for text in report["assumptions"]),
    ]
    lines = [f"{name + ':':<11}{text}" for name, text in rows] + _stage_tables(report["stages"])
    return "\n".join(lines)
