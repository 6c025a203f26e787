"""The sections and keys of the YAML file of `megatron-npu fsdp2`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_type_hints

from megatron_npu import limits
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import flag_of_name, option, options_of, value_problems
from megatron_npu.training.flags.lora import LORA_KEY_NAMES, LoraKeys
from megatron_npu.training.flags.monitoring import HealthFlags, MetricsFlags
from megatron_npu.training.flags.stage import DpoFlags
from megatron_npu.training.metrics.profiling import TraceFlags

Precision = Literal["bf16", "fp32"]
_DERIVED = "Default: derived from the model."
ALIASES = {"model.quant_recipe_name": "model.quant_recipe", "model.quant_converters": "model.converters"}

# For messages in shared code: the key that stands for a flag of `pretrain`, or for a field of the engine's config.
_KEYS = {
    **LORA_KEY_NAMES,
    "--save": "training.output_dir",
    "--load": "training.resume_from_checkpoint",
    "--ckpt-step": "the step of training.resume_from_checkpoint,",
    "--keep-last-n-checkpoints": "training.save_total_limit",
    "--no-check-for-nan-in-loss-and-grad": "--training.skip_nonfinite_steps",
    "--train-iters": "training.max_steps or training.num_train_epochs",
    "--split": "data.split",
    "--seq-length": "data.cutoff_len",
    "--output-prefix": "training.output_dir",
    "--prompt-type": "data.template",
    "--map-keys": "the columns of data.dataset",
    "--workers": "data.preprocessing_num_workers",
    "--json-keys": "the columns of data.dataset",
    "fully_shard_parallel_size": "parallel.fsdp_size",
    "tensor_parallel_size": "parallel.tp_size",
    "context_parallel_size": "parallel.cp_size",
    "expert_parallel_size": "parallel.ep_size",
    "expert_fully_shard_parallel_size": "parallel.ep_fsdp_size",
    "fsdp_plan.apply_modules": "parallel.fsdp_modules",
    "fsdp_plan.ignored_modules": "parallel.ignored_modules",
    "tp_plan.colwise_parallel": "parallel.tp_colwise",
    "tp_plan.rowwise_parallel": "parallel.tp_rowwise",
    "ep_plan.apply_modules": "parallel.ep_modules",
    "ep_plan.apply_efsdp_modules": "parallel.ep_fsdp_modules",
    "ep_plan.dispatcher": "parallel.ep_dispatcher",
    "recompute_plan": "parallel.recompute_modules",
}


@dataclasses.dataclass
class ModelSettings(LoraKeys):
    model_name_or_path: str = option(
        "", "A Hugging Face folder, or a name in transformers' cache. Required.", path=True
    )
    model_id: str | None = option(None, "The class follows from config.json.", inert=True)
    tokenizer_name_or_path: str | None = option(None, "The tokenizer's folder. Default: the model's.", path=True)
    trust_remote_code: bool = option(False, "Let the model and the tokenizer run the Python code in their folders.")
    train_from_scratch: bool = option(False, "Read only config.json, and draw the weights from the seed.")
    allow_missing_weights: bool = option(False, "Weights that the folder lacks start at random, and are no error.")
    init_model_with_meta_device: bool = option(False, "Each rank reads only its share of the weights.")
    quant_recipe: str | None = option(None, "mxfp8, to quantise matrix products.")
    quant_format: str | None = option(None, "E4M3 (the default), E5M2, or HYBRID, whose gradients are E5M2.")
    quant_block_size: int = option(32, "The values that share a scale. Only 32.")
    quant_apply_modules: list[str] | None = option(None, "Where to quantise. Default: the layers.")
    quant_ignored_modules: list[str] | None = option(None, "Where not to quantise.")
    converters: list[str] = option(["quantize.linear.mx"], "quantize.linear.mx, and quantize.moe.mx for the experts.")
    enable_fsdp_low_precision_all_gather: bool = option(False, "Weights are gathered in param_dtype.", inert=True)


@dataclasses.dataclass
class DataSettings:
    dataset: list[str] | dict[str, Any] | None = option(
        None,
        "Files or folders of records, .bin/.idx prefixes, or a mapping with file_name and columns. Required.",
        path=True,
    )
    template: str | None = option(
        None, "A name such as qwen3, a .jinja file, or `empty`. Default: the tokenizer's chat template.", path=True
    )
    cutoff_len: int = option(2048, "The most tokens in a sample.", least=2)
    max_samples: int | None = option(None, "Use only this many records or documents, from the start.", least=1)
    packing: bool | None = option(None, "Put several records in one sample. Default: in stage pt only.")
    overwrite_cache: bool = option(False, "A cache is never used for files that have changed.", inert=True)
    preprocessing_num_workers: int | None = option(None, "Processes that tokenize text in stage pt.", least=1)
    data_manager_type: Literal["lf", "mg"] = option("lf", "The kind of data follows from the files.", inert=True)
    split: str = option("100,0,0", "Shares of the data for training, validation and test.")


@dataclasses.dataclass
class ParallelSettings:
    fsdp_size: int = option(1, "Ranks that share one copy of the weights. Further ranks hold replicas.", least=1)
    tp_size: int = option(1, "Ranks that split each linear layer.", least=1)
    ep_size: int = option(1, "Ranks that split the experts.", least=1)
    ep_fsdp_size: int = option(1, "Ranks that share one copy of each expert.", least=1)
    cp_size: int = option(1, "Ranks that split each sequence.", least=1)
    cp_type: Literal["ulysses", "ring"] = option("ulysses", "How attention spans the ranks of a sequence.")
    fsdp_modules: list[str] | None = option(None, f"The modules whose weights are gathered together. {_DERIVED}")
    ignored_modules: list[str] | None = option(None, "Modules that FSDP does not shard.")
    reshard_after_forward: bool = option(True, "Free gathered weights between forward and backward.")
    ep_modules: list[str] | None = option(None, f"The modules that hold experts. {_DERIVED}")
    ep_fsdp_modules: list[str] | None = option(None, f"The experts that ep_fsdp_size shards. {_DERIVED}")
    ep_dispatcher: str = option("eager", "eager, fused and mc2 all run one overlapped all-to-all.", inert=True)
    tp_colwise: list[str] | None = option(None, f"Linear layers split by output. {_DERIVED}")
    tp_rowwise: list[str] | None = option(None, f"Linear layers split by input. {_DERIVED}")
    recompute: bool = option(False, "Recompute activations in backward, to save memory.")
    recompute_modules: list[str] | None = option(None, "The modules to recompute. Default: the layers.")
    param_dtype: Precision = option("bf16", "The type to compute in. Master weights are fp32.")
    reduce_dtype: Precision = option("fp32", "The type in which ranks sum gradients.")
    num_to_forward_prefetch: int = option(1, "Modules whose weights are gathered ahead in forward.", least=0)
    num_to_backward_prefetch: int = option(1, "Modules whose weights are gathered ahead in backward.", least=0)


@dataclasses.dataclass
class TrainingSettings(HealthFlags, MetricsFlags, TraceFlags, DpoFlags):
    output_dir: str = option(
        "", "The folder for checkpoints/ and huggingface/. A run resumes from it. Required.", path=True
    )
    stage: Literal["sft", "dpo", "pt"] = option(
        "sft", "sft: a record is a sample, and prompts take no loss. dpo: pairs of answers. pt: plain text."
    )
    optimizer: Literal["adamw"] = option("adamw", "The optimizer.")
    lr: float = option(1e-5, "The peak learning rate.", least=0)
    min_lr: float = option(1e-6, "The learning rate at the end; unless given, at most lr.", least=0)
    weight_decay: float = option(0.01, "AdamW's decay. Biases and norms have none.", least=0)
    adam_beta1: float = option(0.9, "The decay of the first moment.", least=0, most=1)
    adam_beta2: float = option(0.95, "The decay of the second moment.", least=0, most=1)
    adam_epsilon: float = option(1e-8, "Added to the root of the second moment.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", least=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = option("cosine", "The curve after warm-up.")
    warmup_ratio: float = option(0.03, "The share of the steps in which the rate rises from 0.", least=0, most=1)
    num_train_epochs: float = option(3.0, "Passes over the data, unless max_steps is given.", above=0)
    max_steps: int = option(-1, "The steps of the whole run; -1 counts epochs instead.", least=-1)
    train_samples: int | None = option(None, "The samples of the whole run, in place of steps or epochs.", least=1)
    rampup_batch_size: list[int] | None = option(
        None, "With train_samples: the first global batch, its increment, and the samples over which it grows."
    )
    per_device_train_batch_size: int = option(8, "Samples in a micro-batch.", least=1)
    gradient_accumulation_steps: int = option(1, "Micro-batches of each data-parallel rank in a step.", least=1)
    seed: int = option(42, "Decides new weights, the order of samples and dropout.", least=0, most=2**32 - 1)
    full_determinism: bool = option(False, "Use only kernels that give the same bits in every run; some are slower.")
    logging_steps: int = option(1, "Steps between log lines.", least=1)
    eval_steps: int = option(
        0, "Steps between validations. Unless it is 0, the run also evaluates at its end.", least=0
    )
    eval_iters: int | None = option(None, "The most global batches in an evaluation. Default: all.", least=1)
    eval_fixed_samples: bool = option(False, "Share the evaluation's samples among the corpora, and report each.")
    skip_train: bool = option(False, "Only evaluate the weights that the run would start from, and write nothing.")
    iterations_to_skip: list[int] = option([], "Skip the samples of these iterations, numbered as in the log.")
    skip_nonfinite_steps: bool = option(False, "Skip a step whose gradients are not finite, instead of stopping.")
    save_steps: int = option(500, "Steps between checkpoints; with 0, only the end is saved.", least=0)
    save_total_limit: int | None = option(None, "Keep only this many checkpoints. Default: all.", least=1)
    resume_from_checkpoint: str | None = option(
        None, "Another run's checkpoint, or an earlier one of this run.", path=True
    )
    save_hf_weights: bool = option(True, "At the end, export the model and its tokenizer to huggingface/.")
    disable_shuffling: bool = option(False, "Read the data in file order.")
    dataloader_num_workers: int = option(0, "Samples are tokenized before the first step.", inert=True)
    dataloader_drop_last: bool = option(False, "Leave out what does not fill a batch at the end of an epoch.")
    distributed_timeout_minutes: float = option(10.0, "How long a rank waits for the others.", above=0)


@dataclasses.dataclass
class OptimizationSettings:
    use_fused_rmsnorm: bool = option(False, "Run each plain RMSNorm as one kernel.")
    use_fused_rotary_pos_emb: bool = option(False, "The model's own rotary embedding runs.", inert=True)
    use_flash_attn: bool = option(False, "Run causal attention in the kernel of `pretrain`, as CP always does.")
    moe_grouped_gemm: bool = option(False, "Experts always run as grouped products.", inert=True)


KEY_NAMES = {flag_of_name(field.name): f"training.{field.name}" for field, _ in options_of(TrainingSettings)} | _KEYS


@dataclasses.dataclass
class Settings:
    model: ModelSettings
    data: DataSettings
    parallel: ParallelSettings
    training: TrainingSettings
    optimization: OptimizationSettings

    def __post_init__(self) -> None:
        raise_config_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        for section in SECTIONS:
            for problem in value_problems(getattr(self, section)):
                flag, rest = problem.split(" ", 1)
                yield f"{section}.{flag.removeprefix('--').replace('-', '_')} {rest}"
        yield from self._product_problems()
        required = {
            "model.model_name_or_path": self.model.model_name_or_path,
            "data.dataset": self.data.dataset,
            "training.output_dir": self.training.output_dir,
        }
        yield from (f"{key} is not set; give it in the file, or as --{key}" for key, x in required.items() if not x)
        if self.training.max_steps == 0:
            yield "training.max_steps is 0; use 1 or more, or -1 to train for training.num_train_epochs"
        if self.training.max_steps > 0 and self.training.train_samples:
            yield "training.max_steps and training.train_samples both give the run's length; remove one"
        if self.training.min_lr > self.training.lr:
            yield f"training.min_lr {self.training.min_lr} is above training.lr {self.training.lr}; lower it"
        if self.model.quant_format and not self.model.quant_recipe:
            yield "model.quant_format is set, and model.quant_recipe is not; set that to mxfp8, or remove the format"

    def _product_problems(self) -> Iterator[str]:
        training = self.training
        batch = {"training.per_device_train_batch_size": training.per_device_train_batch_size}
        step = batch | {"training.gradient_accumulation_steps": training.gradient_accumulation_steps}
        for limit, factors in (
            (limits.TOKENS_IN_MICRO_BATCH, batch | {"data.cutoff_len": self.data.cutoff_len}),
            (limits.SEQUENCES, step),
            (limits.SAMPLES, step | {"training.max_steps": training.max_steps}),
        ):
            yield from limits.product_problems(limit, factors)

    def without_effect(self) -> list[str]:
        """The keys that are set and do nothing here, each with the reason."""
        return [
            f"{section}.{field.name}: {spec.help}"
            for section in SECTIONS
            for field, spec in options_of(getattr(self, section))
            if spec.inert and getattr(getattr(self, section), field.name) != field.default
        ]


SECTIONS: dict[str, type] = get_type_hints(Settings)
