"""The flags of `evaluate`: its own, and those of `pretrain`. It ignores the flags that concern only training."""

import argparse
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from megatron_npu.core.distributed import DistributedDataParallelConfig
from megatron_npu.core.optimizer import OptimizerConfig
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import (
    FlagParser,
    bad_values,
    default_of,
    fields_by_name,
    flags_of,
    from_flags,
    option,
    typed_words,
)
from megatron_npu.training.arguments import FOREIGN_FLAGS, OPTION_GROUPS, build_parser
from megatron_npu.training.flags import run
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.model import MODEL_OPTION_GROUPS, MODEL_OPTIONS
from megatron_npu.training.flags.monitoring import HealthFlags, MetricsFlags
from megatron_npu.training.metrics.profiling import ProfileFlags
from megatron_npu.training.tokenizer import TokenizerConfig


@dataclasses.dataclass
class EvaluateFlags:
    json: bool = option(False, "End the output with the results as one line of JSON.")
    limit: float | None = option(
        None, "Score this many samples. With --tasks, documents per task, or a fraction if below 1.", above=0
    )
    fp32: bool = option(False, "Compute in float32, as a CPU does by default.")
    fsdp_size: int = option(1, "In the FSDP2 engine, the number of ranks that the weights are sharded over.", least=1)

    tasks: list[str] | None = option(None, "Tasks of lm-evaluation-harness, by name, pattern or YAML file.")
    include_path: list[str] | None = option(None, "Folders with task files of your own.", path=True)
    num_fewshot: int | None = option(None, "Examples before each question. Default: the task's.", least=0)
    apply_chat_template: bool = option(False, "Put each prompt into the model's chat template.")
    system_instruction: str | None = option(None, "A system message before each prompt.")
    confirm_run_unsafe_code: bool = option(False, "Allow tasks that run the code which the model writes.")


_HELP = """Score a checkpoint or a Hugging Face folder. Give --load DIR, and either --data-path PREFIX... [--split S] or
--tasks NAME.... The model, its tokenizer and --seq-length come from DIR. The flags of `pretrain` for the data, the
layout, the tokenizer, the kernels, --micro-batch-size, --bf16 and --ckpt-step apply too; see docs/evaluating.md."""

FIELDS = fields_by_name(*OPTION_GROUPS, EvaluateFlags)
# What the FSDP2 engine's messages call our flags.
OPTION_NAMES = {
    "model.model_name_or_path": "--load",
    "model.trust_remote_code": "--trust-remote-code",
    "fully_shard_parallel_size": "--fsdp-size",
    "tensor_parallel_size": "--tensor-model-parallel-size",
    "context_parallel_size": "--context-parallel-size",
    "expert_parallel_size": "--expert-model-parallel-size",
    "expert_fully_shard_parallel_size": "1",
}
# How a model computes, where that changes only speed and rounding. A checkpoint's choice carries over.
KERNELS = (
    *("use_flash_attn", "pad_attention_values", "use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb"),
    *("moe_grouped_gemm", "moe_permute_fusion", "optimization_level", "moe_router_dtype", "attention_softmax_in_fp32"),
)
DOCUMENT_RULES = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
_HONOURED = {
    *(name for name, field in MODEL_OPTIONS.items() if field.metadata["option"].changes_model),
    *KERNELS,
    *("seq_length", "max_position_embeddings", "make_vocab_size_divisible_by", "spec", "bf16", "fp16"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "sequence_parallel"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "num_layer_list", "moe_token_dispatcher_type"),
    *("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage", "moe_router_load_balancing_type"),
    *("moe_expert_capacity_factor", "moe_token_drop_policy", "moe_pad_expert_input_to_capacity"),
    *("micro_batch_size", "global_batch_size", "eval_iters", "eval_fixed_samples", "seed", "deterministic_mode"),
    *("distributed_timeout_minutes", "hccl_group_buffer", "local_rank"),
    *("load", "ckpt_step", "hf_cfg_dir", "no_shared_storage", "skip_train"),
}
_MIXED_GROUPS = (*MODEL_OPTION_GROUPS, run.RunFlags, CheckpointFlags)
_TRAINING_GROUPS = (
    *(OptimizerConfig, DistributedDataParallelConfig, run.ScheduleFlags, run.LogFlags, run.InertFlags),
    *(MetricsFlags, HealthFlags, ProfileFlags),
)
_TRAINING_OPTIONS = {
    *fields_by_name(*_MIXED_GROUPS, *_TRAINING_GROUPS),
    "train_data_path",
    "test_data_path",
    "num_workers",
}
_ONLY_FOR_DATA = {*fields_by_name(run.DataFlags, run.RawDataFlags), "eval_iters", "global_batch_size"}
# Options of any other group reach Megatron's engine as they do in `pretrain`, and the FSDP2 engine refuses them.
CLASSIFIED_OPTIONS = {
    *_TRAINING_OPTIONS,
    *_ONLY_FOR_DATA,
    *fields_by_name(TokenizerConfig, run.SpellingFlags, EvaluateFlags),
}
_ONLY_FOR_TASKS = (
    "include_path",
    "num_fewshot",
    "apply_chat_template",
    "system_instruction",
    "confirm_run_unsafe_code",
)


@dataclasses.dataclass
class Request:
    """`args` has every option of `pretrain`, completed from the model. `given` names the options that were typed."""

    flags: EvaluateFlags
    args: argparse.Namespace
    given: set[str]
    notes: list[str]  # for start-up to print

    def ignore(self, names: Iterable[str], reason: str) -> None:
        """Reset any of these options that the user gave to its default, with a note at start-up."""
        if ignored := sorted(self.given.intersection(names)):
            self.notes.append(f"without effect {reason}: {spelled(ignored)}")
            vars(self.args).update({name: default_of(FIELDS[name]) for name in ignored})
            self.given -= set(ignored)


def spelled(names: Iterable[str]) -> str:
    return ", ".join(flags_of(FIELDS[name])[0] for name in names)


def read_flags(argv: Sequence[str] | None) -> Request:
    def add_own(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        assert isinstance(parser, FlagParser)
        parser.add_options(EvaluateFlags, "evaluation")
        return parser

    if {"-h", "--help"} & set(typed_words(argv)):
        add_own(FlagParser("megatron-npu evaluate", _HELP)).parse_args(["--help"])
    parser = build_parser(add_own)
    args, given = parser.parse_flags(argv), parser.typed_options(argv) & FIELDS.keys()
    request = Request(from_flags(EvaluateFlags, args), args, given, [])
    raise_config_problems([*FOREIGN_FLAGS.refusals(args), *_problems(request)])
    if ignored := FOREIGN_FLAGS.ignored(args):
        request.notes.append(f"without effect: {', '.join(ignored)}")
    request.ignore(_TRAINING_OPTIONS - _HONOURED, "in an evaluation")
    if request.flags.tasks:
        request.ignore(_ONLY_FOR_DATA, "on benchmarks")
        request.ignore(("context_parallel_size", "sequence_parallel"), "on benchmarks, whose requests are not split")
    else:
        request.ignore(["seed"], "on samples that are fixed")
        if "eval_iters" not in request.given:
            request.ignore(["global_batch_size"], "unless --eval-iters is given")
    return request


def _problems(request: Request) -> Iterator[str]:
    flags, args, given = request.flags, request.args, request.given
    for group in (*OPTION_GROUPS, EvaluateFlags):
        yield from (problem for field, problem in bad_values(group, args) if field.name in given)
    if not args.load:
        yield "--load is required; give a run's folder, one iter_ folder in it, or a Hugging Face folder"
    if len(precisions := [name for name in ("fp32", "bf16", "fp16") if name in given]) > 1:
        yield f"{spelled(precisions)} each choose the precision; give one"
    if args.eval_ema:
        yield (
            "--eval-ema is not supported here; evaluate the folder that `megatron-npu convert --to hf --ema` writes, "
            "or add --skip-train to the run's own launch"
        )
    if args.stage == "dpo":
        yield "--stage dpo needs the run's reference; add --skip-train to the run's own launch"
    elif args.stage and flags.tasks:
        yield "--stage says how to read --data-path, and --tasks reads none; drop --stage"
    data = [name for name in ("data_path", "valid_data_path", "mock_data") if getattr(args, name)]
    if len(chosen := data + ["tasks"] * bool(flags.tasks)) != 1:
        found = f"{spelled(chosen)} each say what to score" if chosen else "there is nothing to score"
        yield f"{found}; give one of --data-path, --valid-data-path, --mock-data and --tasks"
    if args.valid_data_path and args.split:
        yield "--split cuts --data-path, and --valid-data-path is scored whole; drop --split"
    if flags.limit is not None and flags.limit % 1 and not (flags.tasks and flags.limit < 1):
        yield f"--limit is {flags.limit}; give a whole number" + ", or a share below 1" * bool(flags.tasks)
    if not flags.tasks:
        yield from (f"{spelled([name])} is for --tasks; drop it" for name in _ONLY_FOR_TASKS if name in given)
        if "eval_iters" in given and (flags.limit or not args.eval_iters):
            yield "--eval-iters is 0, or stands beside --limit; give one of the two, with a value above 0"
