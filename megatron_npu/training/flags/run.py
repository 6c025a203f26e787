"""The options of a run that no config of the library holds."""

import dataclasses
from typing import Literal

from megatron_npu.options import option


@dataclasses.dataclass
class RunFlags:
    micro_batch_size: int | None = option(None, "Sequences per forward pass on one data-parallel rank.", least=1)
    global_batch_size: int | None = option(None, "Sequences per step. Default: micro batch x DP.", least=1)
    train_iters: int | None = option(None, "The step at which training ends.", least=0)
    train_samples: int | None = option(None, "The samples to train on, in place of --train-iters.", least=1)
    rampup_batch_size: list[int] | None = option(
        None, "The first global batch, its increment, and the samples over which it grows to --global-batch-size."
    )
    seed: int = option(1234, "Seeds the weights, dropout and the order of samples.", least=0, most=2**32 - 1)
    deterministic_mode: bool = option(
        False,
        "Use only kernels that give the same bits in every run. On an accelerator some of them are slower.",
        flags=("--deterministic-mode", "--npu-deterministic", "--use-deter-comp"),
    )
    eval_interval: int | None = option(None, "Steps between validations. The run also validates at its end.", least=0)
    eval_iters: int = option(100, "Global batches per validation or test; 0 turns both off.", least=0)
    eval_fixed_samples: bool = option(False, "Evaluate on the same samples every time, and report each corpus.")
    check_for_nan_in_loss_and_grad: bool = option(True, "Skip a step whose gradients are not finite, and go on.")
    distributed_backend: Literal["nccl", "hccl", "gloo"] | None = option(
        None, "Whichever is given, the device's own is used: hccl on an NPU, nccl on a GPU, gloo on a CPU."
    )
    distributed_timeout_minutes: float = option(10, "How long a rank waits for the others.", above=0)
    hccl_group_buffer: str | None = option(None, 'On an NPU, HCCL buffer sizes in MB by group, as in "dp:100;exp:400".')
    local_rank: int | None = option(None, "Set by torch.distributed.launch.", flags=["--local-rank", "--local_rank"])
    manual_gc: bool = option(False, "Turn off automatic garbage collection, so that no rank pauses alone.")
    manual_gc_interval: int = option(0, "With --manual-gc, steps between collections; 0 is never.", least=0)


@dataclasses.dataclass
class ScheduleFlags:
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = option(
        "linear", "The learning rate's curve after warm-up."
    )
    lr_decay_iters: int | None = option(None, "The step that reaches --min-lr. Default: --train-iters.", least=1)
    lr_warmup_iters: int = option(0, "Steps of linear warm-up.", least=0)
    lr_decay_samples: int | None = option(None, "As --lr-decay-iters, with --train-samples.", least=1)
    lr_warmup_samples: int = option(0, "As --lr-warmup-iters, with --train-samples.", least=0)
    lr_warmup_fraction: float | None = option(None, "Warm-up as a share of the decay steps.", least=0, most=1)
    lr_warmup_init: float = option(0.0, "The learning rate that warm-up starts from.", least=0)
    lr_wsd_decay_iters: int | None = option(None, "Steps of the final decay of WSD.", least=1)
    lr_wsd_decay_samples: int | None = option(None, "As --lr-wsd-decay-iters, with --train-samples.", least=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine"] = option("exponential", "The curve of WSD's decay.")
    start_weight_decay: float | None = option(None, "Weight decay at the start. Default: --weight-decay.", least=0)
    end_weight_decay: float | None = option(None, "Weight decay at the end. Default: --weight-decay.", least=0)
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = option("constant", "The weight decay's curve.")
    use_checkpoint_opt_param_scheduler: bool = option(
        False,
        "On resuming, take the schedule from the checkpoint and not from the flags.",
        flags=["--use-checkpoint-opt_param-scheduler", "--use-checkpoint-opt-param-scheduler"],
    )
    override_opt_param_scheduler: bool = option(
        False,
        "On resuming, take the schedule from the flags. This is the default.",
        flags=["--override-opt_param-scheduler", "--override-opt-param-scheduler"],
    )


@dataclasses.dataclass
class DataFlags:
    data_path: list[str] | None = option(
        None, "Prefixes of .bin/.idx pairs, or raw files or folders; each may follow a weight.", path=True
    )
    split: str | None = option(None, "Shares of --data-path for training, validation and test, such as 98,2,0.")
    train_data_path: list[str] | None = option(None, "As --data-path, for training alone.", path=True)
    valid_data_path: list[str] | None = option(None, "As --data-path, for validation alone.", path=True)
    test_data_path: list[str] | None = option(None, "As --data-path, for the test alone.", path=True)
    mock_data: bool = option(False, "Train on generated tokens.")
    data_cache_path: str | None = option(None, "The folder for sample indices. Default: beside the data.", path=True)
    reset_position_ids: bool = option(False, "Count positions from 0 again in each document.")
    reset_attention_mask: bool = option(False, "Let a token attend only within its own document.")
    attention_mask_type: Literal["causal", "general"] = option(
        "causal", "Both values mask later tokens, and other documents with --reset-attention-mask."
    )
    eod_mask_loss: bool = option(False, "Leave end-of-document tokens out of the loss.")
    num_workers: int | None = option(None, "Loader processes per rank. Default: 2, or 0 on a CPU.", least=0)


@dataclasses.dataclass
class RawDataFlags:
    """For a data path that is a raw file or folder, which is tokenized at the first start."""

    handler_name: str = option("GeneralPretrainHandler", "What a raw record is, as in `preprocess`.")
    json_keys: list[str] = option(["text"], "The one field of each record to tokenize.")
    append_eod: bool = option(False, "End each document with the end-of-document token.")
    workers: int = option(1, "Processes that tokenize.", least=1)
    output_prefix: str | None = option(
        None, "Where the tokens are kept. Default: --data-cache-path, or beside the input.", path=True
    )


@dataclasses.dataclass
class SpellingFlags:
    """Flags that are other spellings of our options, or that ask for what is always so here."""

    use_mcore_models: bool = option(False, "The model is always Megatron Core's.")
    accumulate_allreduce_grads_in_fp32: bool = option(False, "Gradients are in fp32 unless --o2-gradient is given.")
    add_position_embedding: bool = option(
        True, "No table of positions; goes with --position-embedding-type rope.", flags=["--no-position-embedding"]
    )
    router_gating_in_fp32: bool = option(False, "The same as --moe-router-dtype fp32.")
    topk_softmax_in_fp32: bool = option(False, "Routing weights are always chosen and normalised in fp32.")


@dataclasses.dataclass
class LogFlags:
    log_interval: int = option(100, "Steps between log lines.", least=1)
    log_throughput: bool = option(False, "Put TFLOP/s in the log line under Megatron's name for it.")
    moe_per_layer_logging: bool = option(False, "Record each MoE layer's router losses and expert load.")


@dataclasses.dataclass
class InertFlags:
    """Flags of Megatron and MindSpeed that only choose between ways to the same result."""

    transformer_impl: Literal["local", "transformer_engine"] | None = option(
        None, "Both values build the same layers.", inert=True
    )
    bias_gelu_fusion: bool = option(True, "Bias and GELU are separate ops.", inert=True)
    bias_swiglu_fusion: bool = option(True, "Bias and SwiGLU are separate ops.", inert=True)
    create_attention_mask_in_dataloader: bool = option(True, "A mask is made only when it is needed.", inert=True)
    disable_gloo_group: bool = option(False, "No gloo side groups are made.", inert=True)
