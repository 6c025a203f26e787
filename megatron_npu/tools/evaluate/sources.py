"""What `--load` holds: which engine scores it, with which flags, and with which tokenizer."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_npu.core import device
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.options import fields_by_name
from megatron_npu.tools.evaluate.flags import CLASSIFIED_OPTIONS, DOCUMENT_RULES, KERNELS, Request, spelled
from megatron_npu.tools.evaluate.foreign_run import flags_in_effect
from megatron_npu.tools.generate import stored_tokenizer
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.origin import Origin, find_origin
from megatron_npu.training.checkpointing.stored_flags import plain_args, stored_options
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.layer_spec import names_custom_spec
from megatron_npu.training.flags.model import MODEL_OPTIONS
from megatron_npu.training.flags.routing import settle_routing
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.config import ModelConfig, apply_model_flags, restore_model_flags
from megatron_npu.training.tokenizer import TokenizerConfig

if TYPE_CHECKING:
    from megatron_npu.training.engines.fsdp2.model import Pretrained

_LONGEST_SAMPLE = 4096  # by default, where no run has chosen a length
_UNSTATED_POSITIONS = 2048  # as in lm-evaluation-harness
_CARRIED_AT = {"HuggingFaceTokenizer": ".", "PretrainedFromHF": ".", **assets.TOKENIZER_FILE}
_FOR_FSDP2 = {"tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size", "seq_length", "bf16"}
_FOR_FSDP2 |= {"use_flash_attn", "use_fused_rmsnorm"}


@dataclasses.dataclass
class Source:
    request: Request
    folder: Path
    origin: Origin | None  # None for a Hugging Face folder
    assets: Path  # a folder with the config, the tokenizer and the like
    stored: dict[str, Any] = dataclasses.field(default_factory=dict)  # the flags of a run of Megatron's engine
    pretrained: "Pretrained | None" = None  # if the FSDP2 engine scores it

    def tokenizer(self) -> MegatronTokenizer:
        """Its files must exist while the command runs, because tokenized raw data is cached under their digest."""
        args, values = self.request.args, {name: self.stored.get(name) for name in fields_by_name(TokenizerConfig)}
        if values["tokenizer_type"] is None and (self.assets / assets.CONFIG).exists():
            values["tokenizer_type"] = "HuggingFaceTokenizer"
        carried = _CARRIED_AT.get(args.tokenizer_type or values["tokenizer_type"] or "")
        if carried and assets.has_tokenizer(self.assets) and (self.assets / carried).exists():
            values.update(tokenizer_model=str(self.assets / carried), tokenizer_name_or_path=None)
        try:
            return stored_tokenizer(argparse.Namespace(**values), {}, args)
        except ConfigError as error:
            if self.is_tokenizer_given:
                raise
            raise ConfigError(f"{self.folder} has no tokenizer that can be used: {error}") from None

    @property
    def is_tokenizer_given(self) -> bool:
        return not self.request.given.isdisjoint(fields_by_name(TokenizerConfig).keys() - {"trust_remote_code"})


def open_source(request: Request, stack: contextlib.ExitStack) -> Source:
    """Fills the model's options in `request.args`. All ranks must call it. `stack` holds the temporary files."""
    args = request.args
    origin = _find_checkpoint(args)
    folder = origin.folder if origin else Path(args.load)
    carried = Path(stack.enter_context(tempfile.TemporaryDirectory())) if origin else folder
    source = Source(request, folder, origin, carried)
    args.load, args.ckpt_step = str(source.folder), None  # a running job may save a newer one meanwhile
    with ranks.together(f"read {source.folder}"):
        if origin is None:
            _from_folder(source)
        elif "fsdp2_format" in origin.common:
            _from_fsdp2(source, origin.common)
        else:
            _from_megatron(source, origin.common)
        if source.pretrained is None:
            request.ignore(["fsdp_size"], "in Megatron's engine, which scores this model")
        _choose_length(source)
    return source


def _find_checkpoint(args: argparse.Namespace) -> Origin | None:
    """None for a Hugging Face folder."""
    root = Path(args.load)
    with ranks.together(f"read --load {root}"):
        is_folder = assets.is_hugging_face_folder(root)
        if not (is_folder or (root / folders.TRACKER).exists()) and (root / "checkpoints").is_dir():
            root /= "checkpoints"
        if is_folder and args.ckpt_step is not None:
            raise ConfigError(f"--ckpt-step chooses among checkpoints, and {root} is a Hugging Face folder; drop it")
        if not (is_folder or args.ckpt_step is not None or folders.latest_checkpoint(root)):
            raise CheckpointError(
                f"--load {root} holds neither a checkpoint nor a Hugging Face config.json; give a run's --save folder "
                "or output_dir, an iter_ folder, or a model's folder"
            )
    return None if is_folder else find_origin(CheckpointFlags(load=str(root), ckpt_step=args.ckpt_step))


def _typed_or_implied(request: Request) -> set[str]:
    """The options that the model's own values must not replace."""
    request.args.parse_notices = []
    return request.given | settle_routing(request.args)


def _from_folder(source: Source) -> None:
    request, args = source.request, source.request.args
    request.ignore(["hf_cfg_dir"], "for a folder, which has its own config")
    _choose_precision(request, "bf16")
    try:
        ModelConfig.of_folder(source.folder)
    except ConfigError as error:
        _use_fsdp2(source, error.problems[0])
        return
    tokenizer = {name: getattr(args, name) for name in fields_by_name(TokenizerConfig)}
    apply_model_flags(args, _typed_or_implied(request))
    vars(args).update(tokenizer, mtp_num_layers=None)  # MTP takes no part in a score


def _from_megatron(source: Source, common: dict[str, Any]) -> None:
    """A checkpoint of `pretrain`, of `convert`, or of Megatron itself."""
    request, args, is_ours = source.request, source.request.args, "hugging_face_files" in common
    request.ignore(["hf_cfg_dir"], "for this checkpoint")
    run = common["args"] if isinstance(common.get("args"), argparse.Namespace) else argparse.Namespace()
    run = plain_args(run if is_ours else flags_in_effect(run, source.folder))
    source.stored = vars(run)
    assets.write_assets(common.get("hugging_face_files") or {}, source.assets)
    if names_custom_spec(run) and not args.spec:  # a checkpoint must not choose code to run
        raise ConfigError(f"this model was trained with --spec {' '.join(run.spec)}; if you trust that, give it too")

    given, options = _typed_or_implied(request), stored_options(run, is_ours=True)
    options |= {name: source.stored.get(name) for name in ("max_position_embeddings", "make_vocab_size_divisible_by")}
    options |= {name: source.stored.get(name) for name in KERNELS}
    options = {name: value for name, value in options.items() if value is not None}
    if "num_query_groups" in options:
        options["group_query_attention"] = True
    if all(options.get(name) for name in ("num_layers", "hidden_size", "num_attention_heads")):
        # No-op layers belong to the run's layout, and the pattern of layers says which ones are dense.
        names = options.keys() - {"noop_layers", "first_k_dense_replace"}
        restore_model_flags(args, argparse.Namespace(**options, hugging_face_options=names), given)
    elif not (args.num_layers and args.hidden_size and args.num_attention_heads):
        raise ConfigError(f"{source.folder} does not say which model it holds; give the model flags of its run")

    is_conversion = is_ours and "progress" not in common
    halves = [name for name in ("bf16", "fp16") if source.stored.get(name)]
    _choose_precision(request, "bf16" if is_conversion else next(iter(halves), "fp32"))
    rules = ("moe_expert_capacity_factor", *(() if request.flags.tasks else DOCUMENT_RULES))
    if dropped := [name for name in rules if source.stored.get(name) and name not in request.given]:
        request.notes.append(f"the run had {spelled(dropped)}, which this evaluation applies only if given again")


def _from_fsdp2(source: Source, common: dict[str, Any]) -> None:
    from megatron_npu.training.engines.fsdp2.lora_state import with_recorded_adapters  # slow to import
    from megatron_npu.training.engines.fsdp2.model_record import ModelRecord
    from megatron_npu.training.engines.fsdp2.state import require_own_checkpoint

    request, precision = source.request, "bf16"
    require_own_checkpoint(source.origin, None)
    if "model_record" in common:
        request.ignore(["hf_cfg_dir"], "for this checkpoint, which has its own config")
        record = ModelRecord.from_state(common["model_record"])
        precision = "bf16" if record.dtype.itemsize == 2 else "fp32"
        assets.write_assets(record.files, source.assets)
    elif request.args.hf_cfg_dir:
        source.assets = Path(request.args.hf_cfg_dir)
    else:
        raise CheckpointError(
            f"{source.folder} holds no config or tokenizer, as an earlier release wrote it. Add --hf-cfg-dir FOLDER, "
            "with the Hugging Face folder that the run began from."
        )
    _choose_precision(request, precision)
    _use_fsdp2(source, f"{source.folder} is a checkpoint of `megatron-npu fsdp2`")
    assert source.pretrained is not None and source.origin is not None
    source.pretrained = with_recorded_adapters(source.pretrained, source.origin, request.args.lora_base)


def _use_fsdp2(source: Source, reason: str) -> None:
    from megatron_npu.training.engines.fsdp2.model import Pretrained  # slow to import
    from megatron_npu.training.flags.fsdp2 import ModelSettings

    request, args = source.request, source.request.args
    # A checkpoint's weights are loaded once the model is sharded.
    keys = ModelSettings(str(source.assets), train_from_scratch=bool(source.origin), init_model_with_meta_device=True)
    keys.trust_remote_code = args.trust_remote_code
    source.pretrained = Pretrained(keys)
    if problems := list(_fsdp2_problems(request)):
        raise ConfigError(f"{'; '.join(problems)}. That engine scores this model, since {reason}")
    request.notes.append(f"the FSDP2 engine scores this model, since {reason}")
    request.ignore(MODEL_OPTIONS.keys() - _FOR_FSDP2, "in the FSDP2 engine")
    config = source.pretrained.config.get_text_config()
    args.padded_vocab_size = config.vocab_size
    args.max_position_embeddings = getattr(config, "max_position_embeddings", None)


def _fsdp2_problems(request: Request) -> Iterator[str]:
    args = request.args
    if args.pipeline_model_parallel_size > 1:
        yield "the FSDP2 engine has no pipeline; drop --pipeline-model-parallel-size, and use --fsdp-size"
    if unknown := sorted(filter(_is_for_megatron, request.given)):
        yield f"the FSDP2 engine cannot apply {spelled(unknown)}; leave that out"
    if args.reset_position_ids != args.reset_attention_mask:
        yield "in the FSDP2 engine, --reset-attention-mask and --reset-position-ids go together; give both or neither"
    if args.fp16:
        yield "the FSDP2 engine has no fp16; use --bf16 or --fp32"


def _is_for_megatron(name: str) -> bool:
    """Whether an option changes the score, in a way that only Megatron's engine knows."""
    changes_model = name in MODEL_OPTIONS and MODEL_OPTIONS[name].metadata["option"].changes_model
    return (
        changes_model
        or name in ("spec", "moe_expert_capacity_factor")
        or name not in (*CLASSIFIED_OPTIONS, "lora_base")
    )


def _choose_precision(request: Request, stored: str) -> None:
    """A CPU computes in float32, which is its fastest."""
    if request.given.isdisjoint(("fp32", "bf16", "fp16")) and device.is_accelerator():
        request.args.bf16, request.args.fp16 = stored == "bf16", stored == "fp16"


def _choose_length(source: Source) -> None:
    """Sets --seq-length. Benchmarks get the whole context, unless that would make longrope use other factors."""
    args, of_run = source.request.args, source.stored.get("seq_length")
    positions = args.max_position_embeddings
    if args.seq_length is not None:
        if source.pretrained and args.seq_length > (positions or args.seq_length):
            raise ConfigError(f"--seq-length is {args.seq_length}, and the model has {positions} positions; lower it")
    elif source.request.flags.tasks and args.rope_scaling_type != "longrope":
        args.seq_length = positions or of_run or _UNSTATED_POSITIONS
    else:
        args.seq_length = of_run or min(positions or _UNSTATED_POSITIONS, _LONGEST_SAMPLE)
