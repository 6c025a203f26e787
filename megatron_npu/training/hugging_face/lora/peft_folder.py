"""Reads and writes the folder of a peft adapter, under Hugging Face's names. It serves both engines."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.core.lora import LowRank
from megatron_npu.core.lora.config import ends_with
from megatron_npu.errors import CheckpointError
from megatron_npu.limits import check_config_file
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.writing import drafted

CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_[AB](?P<end>(?:\.default)?\.weight)")
_STACKED = ("gate_up_proj", "down_proj")  # in the order in which peft wraps a module of experts
_DOWN_OF_UP = {"up_proj": "down_proj", "w3": "w2"}
# We follow these keys, or they do not change what a saved adapter computes. Any other must be unset.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "target_parameters"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "fan_in_fan_out", "task_type"),
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version", "megatron_core"),
    *("megatron_config", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
# The other ways to initialise, such as PiSSA, change the base weights too.
_PLAIN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def is_peft_folder(folder: str | Path) -> bool:
    return any((Path(folder) / name).is_file() for name in (CONFIG, *_WEIGHTS))


def _read_config(path: Path) -> dict[str, Any]:
    check_config_file(path)
    try:
        config = dict(json.loads(assets.read_file(path)).items())
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"{path} is not a JSON object ({error}); fix or restore it") from error
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and key not in _UNDERSTOOD and value not in _PLAIN_VALUES.get(key, ()):
            raise CheckpointError(
                f"{path} has {key} {value!r:.80}, and only plain LoRA is supported. Merge the adapter with peft's "
                "merge_and_unload, and load the merged model"
            )
    return config


class PeftFolder:
    """Stacked experts appear under their parameter's name, such as `model.layers.0.mlp.experts.gate_up_proj`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder)
        self._config = _read_config(folder / CONFIG)
        if (path := next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)) is None:
            raise CheckpointError(f"{folder} has no {_WEIGHTS[0]}; copy the adapter's folder again, whole")
        self._files = WeightFiles(folder, [path])
        self._files.require_trainable(self._files.shapes)
        stored: dict[str, list[str]] = {}
        for name in sorted(self._files.shapes):
            if not (match := _FACTOR.fullmatch(name)):
                raise CheckpointError(
                    f"{path} holds {name}, which is no LoRA factor of a linear layer. Merge the adapter with peft's "
                    "merge_and_unload, and load the merged model"
                )
            stored.setdefault(match["module"], []).append(name)
        if not stored:
            raise CheckpointError(f"{path} holds no tensors; save the adapter again")
        self._names = {self._parameter(module, stored): names for module, names in stored.items()}

    @property
    def modules(self) -> list[str]:
        return list(self._names)

    def _parameter(self, module: str, stored: Mapping[str, Any]) -> str:
        """peft wraps the experts once for each parameter, and names the factors after the wrappers."""
        owner = module.removesuffix(".base_layer")
        if not owner.endswith(".experts"):
            return module
        names = [f"{owner}.{name}" for name in _STACKED]
        if f"{owner}.base_layer" in stored:
            return names[module == owner]
        targets = self._config.get("target_parameters") or ()
        if len(found := [name for name in names if any(ends_with(name, target) for target in targets)]) != 1:
            raise self._misfit(module, "do not fit its target_parameters")
        return found[0]

    def _misfit(self, module: str, flaw: str) -> CheckpointError:
        return CheckpointError(f"the factors of {module} in {self.folder} {flaw}; save the adapter again")

    def _setting(self, module: str, key: str, patterns_key: str) -> float:
        try:
            patterns = (self._config.get(patterns_key) or {}).items()
            found = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value: Any = next(found, self._config.get(key))
        except (AttributeError, re.error) as error:
            raise CheckpointError(f"{self.folder / CONFIG} has an invalid {patterns_key} ({error}); fix it") from error
        if type(value) not in ((int,) if key == "r" else (int, float)) or not 0 < value < math.inf:
            fix = f"make it a {'whole ' * (key == 'r')}number above 0"
            raise CheckpointError(f"{self.folder / CONFIG} gives {module} the {key} {value!r:.40}; {fix}")
        return value

    def read(self, module: str) -> LowRank:
        rank, alpha = (
            int(self._setting(module, "r", "rank_pattern")),
            self._setting(module, "lora_alpha", "alpha_pattern"),
        )
        factors = [self._files.read(name) for name in self._names[module]]
        if len(factors) != 2 or any(x.dim() != 2 for x in factors) or len(factors[0]) != factors[1].shape[1]:
            raise self._misfit(module, "are not a pair of matrices")
        if not all(x.isfinite().all() for x in factors):
            raise self._misfit(module, "are not finite")
        (a, b), is_stacked = factors, module.rpartition(".")[0].endswith(".experts")
        if len(a) % rank if is_stacked else len(a) != rank:
            raise self._misfit(module, f"do not have the rank {rank} of its {CONFIG}")
        if is_stacked:  # A is stored as [experts * r, in], and B as [out, r * experts]
            a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
        return LowRank(a, b, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))


def _targets(adapted: Sequence[str], linears: Sequence[str]) -> Iterator[str]:
    """peft's `target_modules`: the last part of a name if all such modules are adapted, and else whole names."""
    partly = {name.rpartition(".")[2] for name in set(linears).difference(adapted)}
    if any(name.endswith(f".experts.{_STACKED[0]}") for name in linears):
        partly |= {"gate_proj", "up_proj"}  # peft takes these ends for that stack too, and doubles its rank
    for name in adapted:
        if (end := name.rpartition(".")[2]) in partly:
            yield name
            yield re.sub(r"(?<=\.experts)\.\d+", "", name)  # transformers 4 numbers experts, and 5 does not
        else:
            yield end


def _empty_down_projections(adapters: Mapping[str, LowRank]) -> Iterator[tuple[str, LowRank]]:
    """peft does not load the adapters of the experts' gate and up unless their down projection has one too."""
    for module, (a, b, scale) in adapters.items():
        expert, _, end = module.rpartition(".")
        if end in _DOWN_OF_UP and re.search(r"\.experts\.\d+$", expert):
            yield f"{expert}.{_DOWN_OF_UP[end]}", LowRank(b.new_zeros(b.shape[::-1]), a.new_zeros(a.shape[::-1]), scale)


def _as_wrapped(stacks: Mapping[str, LowRank]) -> Iterator[tuple[str, LowRank]]:
    """Stacks of experts under the names of peft's wrappers, of which that of the down projection is the outer one."""
    for name, (a, b, scale) in stacks.items():
        owner, _, key = name.rpartition(".")
        is_inner = key != _STACKED[1] and f"{owner}.{_STACKED[1]}" in stacks
        yield owner + ".base_layer" * is_inner, LowRank(a.flatten(0, 1), b.permute(1, 2, 0).flatten(1), scale)


def write_peft_folder(
    folder: Path, adapters: Mapping[str, LowRank], linears: Sequence[str], base: str | None, files: Mapping[str, bytes]
) -> None:
    """`adapters` have one rank and one scale, and `linears` names all linear layers.

    Experts are named singly, or a stack of them after its parameter. `files` are the model's. Those of the tokenizer
    and of generation go with the adapter.
    """
    adapters = {**dict(_empty_down_projections(adapters)), **adapters}
    ((rank, scale),) = {(each.rank, each.scale) for each in adapters.values()}
    stacks = {name: each for name, each in adapters.items() if each.a.ndim == 3}
    adapters, alpha = {name: each for name, each in adapters.items() if name not in stacks}, round(scale * rank, 10)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(set(_targets(list(adapters), linears))),
        **({"target_parameters": sorted(stacks)} if stacks else {}),
    }
    tensors = {
        f"{_PREFIX}{module}.lora_{name}.weight": factor.contiguous().clone()  # safetensors refuses shared memory
        for module, (a, b, _) in (*adapters.items(), *_as_wrapped(stacks))
        for name, factor in (("A", a), ("B", b))
    }
    with drafted(folder) as draft:
        save_file(tensors, draft / _WEIGHTS[0], {"format": "pt"})
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        # With a config.json, the folder would look like a whole model.
        assets.write_assets({name: content for name, content in files.items() if name != assets.CONFIG}, draft)
