"""From config.json to model flags, and back."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.architecture import (
    ALSO_SET_BY,
    LLAMA3_SCALING,
    Architecture,
    flag,
    with_defaults,
)
from megatron_npu.training.hugging_face.families import FAMILIES, Config, Family

_LLAMA3_KEYS = dict(zip(("factor", *LLAMA3_SCALING[1:]), LLAMA3_SCALING, strict=True))
_FRACTIONAL = ("rms_norm_eps", "rope_theta", "attention_dropout", "factor", "low_freq_factor", "high_freq_factor")
_SWITCHES = ("attention_bias", "mlp_bias")


class ModelConfig:
    """A config.json that we support: its family, and the options that it stands for."""

    def __init__(self, config: Config, source: object) -> None:
        self.config, self.source = config, source
        families = {family.model_type: family for family in FAMILIES}
        if (model_type := str(config.get("model_type"))) not in families:
            raise ConfigError(f"{source} has model_type {model_type!r}; the supported ones are {', '.join(families)}")
        self.family = families[model_type]
        self.options: dict[str, Any] = {}
        try:
            raise_config_problems(f"{source} {problem}" for problem in self._read())
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise ConfigError(f"{source} has a value of the wrong kind ({error}); restore the original") from error
        self.architecture = Architecture.of(with_defaults(self.options))

    @classmethod
    def parse(cls, text: bytes, source: object) -> "ModelConfig":
        try:
            return cls(dict(json.loads(text)), source)
        except ConfigError:
            raise
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{source} is not a JSON object ({error}); fix or restore it") from error

    @classmethod
    def of_folder(cls, folder: str | Path) -> "ModelConfig":
        path = Path(folder) / assets.CONFIG
        return cls.parse(assets.read_file(path), path)

    def _read(self) -> Iterator[str]:
        """Fills `options`, and yields what we cannot do."""
        family, options = self.family, self.options
        present = {family.aliases.get(key, key): value for key, value in self.config.items() if value is not None}
        rope = present.get("rope_scaling") or present.get("rope_parameters") or {}
        config = family.defaults | present
        config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        config.setdefault("head_dim", config.get("hidden_size", 0) // config.get("num_attention_heads", 1))
        if flaws := list(_value_problems(config, family.settings)):
            yield from flaws
            return
        for key, name in family.settings.items():
            if options.setdefault(name, config[key]) != config[key]:
                keys = " and ".join(key for key, other in family.settings.items() if other == name)
                yield f"has different values for {keys}, which is not supported"
        options.update({name: not config[key] for key, name in family.opposites.items()})
        options.update(family.fixed | options)
        if family.moe_mlp:
            pattern = [int(family.is_moe_layer(config, layer)) for layer in range(options["num_layers"])]
            options["moe_layer_freq"] = 1 if all(pattern) else pattern
            if options["moe_router_topk"] == 1 and not options.get("moe_router_pre_softmax"):
                yield "normalises the weight of a token's only expert, which is not supported"
        yield from self._read_rope_scaling(rope)
        for key, value in family.required.items():
            if config.get(key, value) != value:
                yield f"has {key} {config[key]!r}, and only {value!r} is supported"
        if family.has_window(self.config):
            yield "has an active sliding_window, which is not supported; turn it off if no sequence is longer than it"
        if "quantization_config" in config:
            yield "describes a quantized model; load the unquantized one"

    def _read_rope_scaling(self, rope: Config) -> Iterator[str]:
        kind = rope.get("rope_type", rope.get("type", "default"))
        keys = {"default": {}, "llama3": _LLAMA3_KEYS, "linear": {"factor": "rotary_seq_len_interpolation_factor"}}
        if kind not in keys:
            yield f"has RoPE scaling of type {kind!r}; the supported ones are llama3 and linear"
            return
        yield from _value_problems(rope, keys[kind])
        self.options.update({name: rope.get(key) for key, name in keys[kind].items()})
        if kind == "llama3":
            self.options["rope_scaling_type"] = kind

    def contradictions(self, args: argparse.Namespace, given: set[str]) -> Iterator[str]:
        """A sentence for each difference from `args`. Those that `given` flags cause hide the ones that follow."""
        differences = Architecture.of(args).differences(self.architecture)
        causes = {name: [n for n in (name, *ALSO_SET_BY.get(name, ())) if n in given] for name in differences}
        for name, (ours, theirs) in differences.items():
            if causes[name] or not any(causes.values()):
                typed = " with ".join(_as_typed(args, cause) for cause in causes[name] or [name])
                yield f"{typed} contradicts {self.source}: {name} is {theirs} there, not {ours}; drop or change it"


def _value_problems(config: Config, keys: dict[str, str]) -> Iterator[str]:
    for key in keys:
        value = config.get(key)
        if key in _SWITCHES:
            is_valid = type(value) is bool
        elif key in _FRACTIONAL:
            is_valid = isinstance(value, int | float) and value >= 0
        else:
            is_valid = isinstance(value, int) and value > 0
        if not is_valid:
            yield f"has {f'no {key}' if value is None else f'the invalid {key} {value!r}'}; restore the original"


def _as_typed(args: argparse.Namespace, name: str) -> str:
    value = getattr(args, name, None)
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return flag(name) if isinstance(value, bool) else f"{flag(name)} {text}"


def apply_model_flags(args: argparse.Namespace, given: set[str]) -> None:
    """Fill the model flags from the folder `args.load`. `given` names the options that the user typed, which stay."""
    model = ModelConfig.of_folder(args.load)
    _fill(args, model.options, given)
    raise_config_problems(model.contradictions(args, given))
    if getattr(args, "tokenizer_type", None) is None and assets.has_tokenizer(args.load):
        assets.use_tokenizer(args, args.load)


def restore_model_flags(args: argparse.Namespace, stored: argparse.Namespace, given: set[str]) -> None:
    """As `apply_model_flags`, from the flags of a run or conversion that had it applied. Loading checks `given`."""
    architecture = Architecture.of(stored)
    names = {name for name, value in vars(architecture).items() if value is not None}
    names |= {*stored.hugging_face_options, "norm_topk_prob"}
    options = {name: value for name, value in vars(stored).items() if name in names}
    options["num_layers"] = architecture.num_layers  # no-op layers belong to the layout, which may change
    if pattern := architecture.moe_layer_freq:
        options["moe_layer_freq"] = 1 if all(pattern) else pattern
    _fill(args, options, given)


def _fill(args: argparse.Namespace, options: dict[str, Any], given: set[str]) -> None:
    """`options` describe the model without no-op layers. Checkpoints keep the list of their names."""
    options, noops = dict(options), getattr(args, "noop_layers", None) or ()
    options["num_layers"] += len(set(noops))
    if isinstance(options.get("moe_layer_freq"), list):
        kinds = iter(options["moe_layer_freq"])
        options["moe_layer_freq"] = [0 if slot in noops else next(kinds, 0) for slot in range(options["num_layers"])]
    vars(args).update({name: value for name, value in options.items() if name not in given})
    args.hugging_face_options = sorted(options)


def _describe(family: Family, args: argparse.Namespace) -> Config:
    """The family's nearest config, in the spelling that transformers 4 and 5 both read."""
    architecture = Architecture.of(args)
    values = vars(with_defaults(vars(args))) | vars(architecture)
    values["ffn_hidden_size"] = architecture.ffn_hidden_size or architecture.moe_ffn_hidden_size
    values["max_position_embeddings"] = values["max_position_embeddings"] or values["seq_length"]
    config = {key: values[name] for key, name in family.settings.items()}
    config |= {key: not values[name] for key, name in family.opposites.items()}
    config |= family.describe_dense_layers([i for i, is_moe in enumerate(values["moe_layer_freq"] or ()) if not is_moe])
    config["rope_theta"], config["rope_scaling"] = float(architecture.rotary_base), None
    if architecture.rope_scaling_type == "llama3":
        scaling = {key: float(values[name]) for key, name in _LLAMA3_KEYS.items()}
        length = {"original_max_position_embeddings": int(values["original_max_position_embeddings"])}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling, **length}
    elif factor := architecture.rotary_seq_len_interpolation_factor:
        config["rope_scaling"] = {"rope_type": "linear", "factor": float(factor)}
    return config


def _updated(carried: ModelConfig, args: argparse.Namespace) -> Config:
    """The carried config, with what the run has changed since, such as the base of RoPE."""
    family = carried.family
    old, new = _describe(family, with_defaults(carried.options)), _describe(family, args)
    new["max_position_embeddings"] = max(old["max_position_embeddings"], new["max_position_embeddings"] or 0)
    changes = {key: value for key, value in new.items() if value != old[key] and key != "attention_dropout"}
    outdated = {alias for alias, key in family.aliases.items() if key in changes}
    if "rope_theta" in changes or "rope_scaling" in changes:
        changes |= {key: new[key] for key in ("rope_theta", "rope_scaling")}
        outdated.add("rope_parameters")
    if "num_hidden_layers" in changes:
        outdated.add("layer_types")
    return {key: value for key, value in carried.config.items() if key not in outdated} | changes


def config_for(args: argparse.Namespace, carried: ModelConfig | None = None) -> ModelConfig:
    """A config that, read back, has the architecture of `args`."""
    architecture = Architecture.of(args)
    candidates = [_updated(carried, args)] if carried else []
    for family in FAMILIES:
        if bool(family.moe_mlp) == bool(architecture.num_moe_experts):
            names = {"architectures": [family.class_name], "model_type": family.model_type, "hidden_act": "silu"}
            candidates.append(names | _describe(family, args))
    models = [ModelConfig(config, "this model") for config in candidates]
    nearest = min(models, key=lambda model: len(architecture.differences(model.architecture)))
    if differences := architecture.differences(nearest.architecture):
        lacks = "; ".join(f"{n} {theirs}, not {ours} ({flag(n)})" for n, (ours, theirs) in differences.items())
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
