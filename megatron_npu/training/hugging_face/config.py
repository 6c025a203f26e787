"""From config.json to model flags, and back."""

import argparse
import contextlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles, is_dequantised_on_reading
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.errors import CheckpointError, ConfigError, raise_config_problems
from megatron_npu.limits import check_config_file, check_config_text
from megatron_npu.options import flags_of
from megatron_npu.training.flags.layer_spec import names_custom_spec
from megatron_npu.training.flags.model import MODEL_DEFAULTS, MODEL_OPTIONS, architecture_of
from megatron_npu.training.flags.other_models import OTHER_MODELS
from megatron_npu.training.flags.rope import ORIGINAL_LENGTH
from megatron_npu.training.hugging_face import assets, rope
from megatron_npu.training.hugging_face.families import FAMILIES
from megatron_npu.training.hugging_face.families.family import Config, Family
from megatron_npu.training.hugging_face.tensors import mtp_layers_in, spelling_of

# What a larger model says of its text model too.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype", "transformers_version")
_ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")  # all may stand in `rope_parameters`
# The other options that decide a setting of an Architecture.
_ALSO_SET_BY = {
    "num_layers": ("noop_layers",),
    "add_qkv_bias": ("add_bias_linear",),
    "rope_scaling_type": ("use_rope_scaling", "rotary_scaling_factor"),
    "rope_scaling_factor": ("max_position_embeddings", "rotary_scaling_factor"),
    "rotary_percent": ("partial_rotary_factor",),
    "index_topk_pattern": ("index_topk_freq", "index_skip_topk_offset"),
    "sliding_window": ("interleave_sliding_window", "window_size", "window_attn_skip_freq"),
    "linear_attention_freq": ("full_attention_interval",),
    "moe_layer_freq": ("first_k_dense_replace",),
    "moe_ffn_hidden_size": ("ffn_hidden_size",),
    "moe_router_pre_softmax": ("norm_topk_prob",),
    "moe_shared_expert_intermediate_size": ("n_shared_experts",),
}


class ModelConfig:
    """A config.json that we support: its family, and the options that it stands for."""

    def __init__(self, config: Config, source: object) -> None:
        self.config, self.source = config, source
        known = {name: family for family in FAMILIES for name in (family.model_type, *family.wrappers)}
        # Some published configs name only their class, as LongCat-Flash's does.
        of_class = (family.model_type for family in FAMILIES if config.get("architectures") == [family.class_name])
        if (model_type := str(config.get("model_type") or next(of_class, None))) not in known:
            named = (f". {other.refusal()}" for other in OTHER_MODELS if model_type in other.model_types)
            usual = f"; the supported ones are {', '.join(known)}. `megatron-npu fsdp2` trains most of the others"
            raise ConfigError(f"{source} has model_type {model_type!r}{next(named, usual)}")
        self.family = known[model_type]
        self.options: dict[str, Any] = {}
        try:
            if model_type in self.family.wrappers:
                names = {"model_type": self.family.model_type, "architectures": [self.family.class_name]}
                self.config = config.get("text_config", {}) | {k: config[k] for k in _OUTER_KEYS if k in config} | names
            problems = [f"{source} {problem}" for problem in self._read()]
        except (TypeError, AttributeError, ZeroDivisionError, ValueError) as error:
            raise ConfigError(f"{source} has a value of the wrong kind ({error}); restore the original") from error
        raise_config_problems(problems)
        self.architecture = architecture_of(argparse.Namespace(**self.options))

    @classmethod
    def parse(cls, text: bytes, source: object) -> "ModelConfig":
        check_config_text(text, source)
        try:
            return cls(dict(json.loads(text)), source)
        except ConfigError:
            raise
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{source} is not a JSON object ({error}); fix or restore it") from error

    @classmethod
    def of_folder(cls, folder: str | Path) -> "ModelConfig":
        path = Path(folder) / assets.CONFIG
        check_config_file(path)  # before all of it is read
        return cls.parse(assets.read_file(path), path)

    def _read(self) -> Iterator[str]:
        """Fills `options`, and yields what we cannot do."""
        family, options = self.family, self.options
        present = {
            family.aliases.get(key, key): value
            for key, value in self.config.items()
            if value is not None or key in family.nullable
        }
        scaling = present.get("rope_scaling") or present.get("rope_parameters")
        scaling = scaling or family.defaults.get("rope_scaling", {})
        config = family.defaults | present
        config |= {key: scaling[key] for key in _ROPE_KEYS if key in scaling}
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        config.setdefault("head_dim", config.get("hidden_size", 0) // config.get("num_attention_heads", 1))
        if flaws := list(_value_problems(config, family.settings, family.nullable)):
            yield from flaws
            return
        for key, name in family.settings.items():
            if options.setdefault(name, config.get(key)) != config.get(key):
                keys = " and ".join(key for key, other in family.settings.items() if other == name)
                yield f"has different values for {keys}, which is not supported"
        options.update({name: not config[key] for key, name in family.opposites.items()})
        options.update(family.fixed | options)
        yield from family.read_more(config, options)
        if family.moe_mlp:
            pattern = [int(family.is_moe_layer(config, layer)) for layer in range(options["num_layers"])]
            options["moe_layer_freq"] = 1 if all(pattern) else pattern
            if options["moe_router_topk"] == 1 and not options.get("moe_router_pre_softmax"):
                yield "normalises the weight of a token's only expert, which is not supported"
        yield from self._read_rope_scaling(scaling)
        for key, value in family.required.items():
            if key not in family.settings and config.get(key, value) != value:
                yield f"has {key} {config[key]!r}, and only {value!r} is supported"
        if family.windows:
            yield from family.windows.read(self.config, options)
        if "quantization_config" in config and not is_dequantised_on_reading(config["quantization_config"]):
            yield "describes a quantized model; load an unquantized one, MXFP4, or FP8 with a weight_block_size"

    def _read_rope_scaling(self, scaling: Config) -> Iterator[str]:
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind not in rope.KEYS:
            yield f"has RoPE scaling of type {kind!r}; the supported ones are llama3, yarn and linear"
            return
        if kind in ("llama3", "yarn"):  # in transformers, one beside the other keys of the config wins
            outer = {rope.LENGTH: self.config[rope.LENGTH]} if self.config.get(rope.LENGTH) else {}
            scaling = {rope.LENGTH: self.options["max_position_embeddings"]} | scaling | outer
        if (
            kind in ("llama3", "linear")
            and scaling.get("mscale_all_dim")
            and self.options.get("multi_latent_attention")
        ):
            yield f"has mscale_all_dim with RoPE scaling of type {kind!r}; it is supported only with yarn"
        if flaws := list(_value_problems(scaling, rope.KEYS[kind])):
            yield from flaws
            return
        self.options.update({name: scaling[key] for key, name in rope.KEYS[kind].items()})
        if kind in ("llama3", "yarn"):
            self.options["rope_scaling_type"] = kind
        if kind == "yarn":
            yield from rope.read_yarn(scaling, self.options)

    def differences(self, other: Architecture) -> dict[str, tuple[Any, Any]]:
        """By option, the other model's value and this one's. MTP layers do not count: the tensors decide on those."""
        given, own = other.settings(), self.architecture.settings()
        pairs = {name: (given.get(name), own.get(name)) for name in given | own if name != "mtp_num_layers"}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def contradictions(self, args: argparse.Namespace, given: set[str]) -> Iterator[str]:
        """A sentence for each difference from `args`. If `given` flags cause any, only those are listed."""
        differences = self.differences(architecture_of(args))
        causes = {name: [n for n in (name, *_ALSO_SET_BY.get(name, ())) if n in given] for name in differences}
        for name, (ours, theirs) in differences.items():
            if causes[name] or not any(causes.values()):
                typed = " with ".join(_as_typed(args, cause) for cause in causes[name] or [name])
                yield f"{typed} contradicts {self.source}: {name} is {theirs} there, not {ours}; drop or change it"


def _value_problems(config: Config, keys: Mapping[str, str], nullable: tuple[str, ...] = ()) -> Iterator[str]:
    """Each key must have a value of its option's type. One that may be null may be 0 too."""
    for key, name in keys.items():
        value, declared = config.get(key), MODEL_OPTIONS[name].type
        types = get_args(declared) or (declared,)
        if key in nullable and not value:
            is_valid = True
        elif bool in types:
            is_valid = type(value) is bool
        elif float in types:
            is_valid = isinstance(value, int | float) and 0 <= value < math.inf
        else:
            is_valid = isinstance(value, int) and value > 0 if int in types else value is not None
        if not is_valid:
            yield f"has {f'no {key}' if value is None else f'the invalid {key} {value!r}'}; restore the original"


def _flag(name: str) -> str:
    return flags_of(MODEL_OPTIONS[name])[0]


def _as_typed(args: argparse.Namespace, name: str) -> str:
    value = getattr(args, name, None)
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return _flag(name) if isinstance(value, bool) else f"{_flag(name)} {text}"


def apply_model_flags(args: argparse.Namespace, given: set[str]) -> None:
    """Fill the model flags from the folder `args.load`. `given` names the options that the user typed, which stay."""
    model = ModelConfig.of_folder(args.load)
    options = dict(model.options)
    with contextlib.suppress(CheckpointError):  # loading reports it on every rank
        if model.family.mtp:
            names, architecture = WeightFiles(Path(args.load)).shapes, model.architecture
            if count := mtp_layers_in(architecture, spelling_of(architecture, model.family, names), names):
                options["mtp_num_layers"] = count
    _fill(args, options, given)
    raise_config_problems(model.contradictions(args, given))
    if getattr(args, "tokenizer_type", None) is None and assets.has_tokenizer(args.load):
        assets.use_tokenizer(args, args.load)


def restore_model_flags(args: argparse.Namespace, stored: argparse.Namespace, given: set[str]) -> None:
    """As `apply_model_flags`, from the flags of a run or conversion that had it applied. Loading checks `given`."""
    settings = architecture_of(stored).settings()
    names = {name for name, value in settings.items() if value is not None}
    names |= {*stored.hugging_face_options, "norm_topk_prob"}
    options = {name: value for name, value in vars(stored).items() if name in names}
    options["num_layers"] = settings["num_layers"]  # no-op layers belong to the layout, which may change
    if pattern := settings.get("moe_layer_freq"):
        options["moe_layer_freq"] = 1 if all(pattern) else pattern
    _fill(args, options, given)


def _fill(args: argparse.Namespace, options: dict[str, Any], given: set[str]) -> None:
    """`options` describe the model without no-op layers. Checkpoints keep the list of their names."""
    options, noops = dict(options), getattr(args, "noop_layers", None) or ()
    options["num_layers"] += len(set(noops))
    if isinstance(options.get("moe_layer_freq"), list):
        kinds = iter(options["moe_layer_freq"])
        options["moe_layer_freq"] = [0 if slot in noops else next(kinds, 0) for slot in range(options["num_layers"])]
    if "max_position_embeddings" in given and _is_too_short_for_yarn(args.max_position_embeddings, options):
        given = given - {"max_position_embeddings"}
        vars(args).setdefault("parse_notices", []).append(
            f"--max-position-embeddings stays the model's {options['max_position_embeddings']}, since the factor of "
            "its YaRN follows from that"
        )
    vars(args).update({name: value for name, value in options.items() if name not in given})
    args.hugging_face_options = sorted(options)


def _is_too_short_for_yarn(longest: int | None, options: dict[str, Any]) -> bool:
    """A length below the one before scaling bounds the run's sequences, and cannot be meant to set the factor."""
    sets_factor = options.get("rope_scaling_type") == "yarn" and not options.get("multi_latent_attention")
    return sets_factor and "max_position_embeddings" in options and (longest or 0) < options[ORIGINAL_LENGTH]


def _describe(family: Family, args: argparse.Namespace) -> Config:
    """The family's nearest config, in the spelling that transformers 4 and 5 both read."""
    settings = (architecture := architecture_of(args)).settings()
    values: Config = MODEL_DEFAULTS | vars(args) | {"num_query_groups": settings.get("num_attention_heads")} | settings
    values["ffn_hidden_size"] = settings.get("ffn_hidden_size") or settings.get("moe_ffn_hidden_size")
    values["max_position_embeddings"] = values["max_position_embeddings"] or values["seq_length"]
    config = {key: values[name] for key, name in family.settings.items()}
    config |= {key: not values[name] for key, name in family.opposites.items()}
    config["rope_theta"], config["rope_scaling"] = float(values["rotary_base"]), rope.describe_scaling(settings)
    config |= family.windows.describe(architecture.layers) if family.windows else {}
    return config | family.describe_more(settings | {"layers": architecture.layers})


def _updated(carried: ModelConfig, args: argparse.Namespace) -> Config:
    """The carried config, with what the run has changed since, such as the base of RoPE."""
    family = carried.family
    old, new = _describe(family, argparse.Namespace(**carried.options)), _describe(family, args)
    new["max_position_embeddings"] = max(old["max_position_embeddings"], new["max_position_embeddings"] or 0)
    changes = {key: value for key, value in new.items() if value != old[key] and key != "attention_dropout"}
    outdated = {alias for alias, key in family.aliases.items() if key in changes}
    if changes.keys() & _ROPE_KEYS:
        changes |= {key: new[key] for key in _ROPE_KEYS if key in new}
        outdated |= {"rope_parameters", rope.LENGTH}
    if "num_hidden_layers" in changes:
        outdated |= {key for key in carried.config if key.endswith("layer_types")}
    return {key: value for key, value in carried.config.items() if key not in outdated} | changes


def _new_configs(args: argparse.Namespace) -> Iterator[Config]:
    """The nearest config of each family that has the model's kinds of attention and MLP."""
    settings = architecture_of(args).settings()
    is_latent, is_moe = (bool(settings.get(name)) for name in ("multi_latent_attention", "num_moe_experts"))
    for family in sorted(FAMILIES, key=lambda family: not family.is_named(getattr(args, "model_type_hf", None))):
        # The families with latent attention can describe a dense model too.
        if is_latent == ("multi_latent_attention" in family.fixed) and (is_latent or bool(family.moe_mlp) == is_moe):
            activation = {key: value for key, value in family.required.items() if key.startswith("hidden_act")}
            names = {"architectures": [family.class_name], "model_type": family.model_type}
            yield names | activation | _describe(family, args)


def families_near(args: argparse.Namespace) -> list[Family]:
    """The families that differ least from the model of `args`, with that of the folder `args.load` first."""
    args = argparse.Namespace(**vars(args) | {"padded_vocab_size": args.padded_vocab_size or 1})
    architecture, configs, models = architecture_of(args), list(_new_configs(args)), []
    if (folder := getattr(args, "load", None)) and assets.is_hugging_face_folder(folder):
        configs.insert(0, ModelConfig.of_folder(folder).config)
    for config in configs:
        with contextlib.suppress(ConfigError):
            models.append(ModelConfig(config, "this model"))
    least = min((len(model.differences(architecture)) for model in models), default=0)
    return [model.family for model in models if len(model.differences(architecture)) == least] or list(FAMILIES)


def config_for(args: argparse.Namespace, carried: ModelConfig | None = None) -> ModelConfig:
    """A config that, read back, has the architecture of `args`."""
    architecture = architecture_of(args)
    if names_custom_spec(args):
        raise ConfigError(
            f"no Hugging Face family is known to compute what --spec {' '.join(args.spec)} does. If it is the standard "
            "layer's function, run `pretrain` without it and with `--train-iters 0 --load RUN --save NEW`; export NEW"
        )
    candidates = [*([_updated(carried, args)] if carried else []), *_new_configs(args)]
    models, refusals = [], []
    for config in candidates:
        try:
            models.append(ModelConfig(config, "this model"))
        except ConfigError as error:
            refusals.append(error)
    if not models:
        raise refusals[0]
    nearest = min(models, key=lambda model: len(model.differences(architecture)))
    differences = nearest.differences(architecture)
    if epsilons := differences.pop("mla_norm_epsilon", None):
        warnings.warn(
            f"transformers norms MLA's latents with an epsilon of {epsilons[1]}, and this model with {epsilons[0]}, so "
            f"its logits will differ a little there; --mla-norm-epsilon {epsilons[1]} trains a model that agrees",
            stacklevel=2,
        )
    if differences:
        lacks = "; ".join(f"{n} {theirs}, not {ours} ({_flag(n)})" for n, (ours, theirs) in differences.items())
        raise ConfigError(
            f"no supported Hugging Face family computes what this model does. The nearest, {nearest.family.model_type},"
            f" has {lacks}. Train with those settings, or keep to checkpoints"
        )
    return nearest


def check_exportable(args: argparse.Namespace, files: dict[str, bytes] | None = None) -> None:
    """Raises now what an export of this run's checkpoints would, if they carry `files`."""
    text = (files or {}).get(assets.CONFIG)
    carried = ModelConfig.parse(text, "the config.json to export (--hf-cfg-dir sets it)") if text else None
    config_for(argparse.Namespace(**vars(args) | {"padded_vocab_size": args.padded_vocab_size or 1}), carried)
