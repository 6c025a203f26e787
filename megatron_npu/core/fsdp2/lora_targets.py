"""The weights of a transformers model that LoRA's targets name. The model may be sharded or not."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from megatron_npu.core.fsdp2.experts import CustomExperts, RoutedExperts, is_stacked_experts
from megatron_npu.core.fsdp2.stored_layout import EXPERT_PARTS
from megatron_npu.core.fsdp2.structure import parameter_names
from megatron_npu.core.fsdp2.tensor_parallel import SplitLinear
from megatron_npu.core.lora.config import LoraConfig
from megatron_npu.core.lora.transform import Site
from megatron_npu.errors import ConfigError, named

ALL_LINEAR = "all-linear"
_MEGATRON_NAMES = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"),
    "linear_fc2": ("down_proj", "w2"),
}
_HALVES = [set(names) for names in zip(*EXPERT_PARTS["gate_up_proj"], strict=True)]  # the names of gate, and of up
_OUTPUT, _ROUTER = "output layer", "router"


def weight_sites(model: nn.Module) -> dict[str, Site]:
    """Each module's `weight` under the module's name, and each stack of experts' matrices under its own."""
    sites = []
    for path, layer in model.named_modules():
        if isinstance(weight := getattr(layer, "weight", None), nn.Parameter):
            sites.append(Site(path, layer, "lora", weight))
        elif isinstance(layer, RoutedExperts) or is_stacked_experts(layer) or path.endswith(".experts"):
            stacks = ((key, stack) for key, stack in layer.named_parameters(recurse=False) if stack.ndim == 3)
            sites += [Site(f"{path}.{key}", layer, f"{key}_lora", stack) for key, stack in stacks]
    return {site.name: site for site in sites if site.name}


def is_stack(site: Site) -> bool:
    return site.attribute != "lora"


def is_transposed(site: Site) -> bool:
    """Whether its matrices are [in, out]."""
    return is_stack(site) and getattr(site.layer, "is_transposed", False)


def matrix_shape(site: Site) -> tuple[int, ...]:
    """[out, in], after the number of experts if it is a stack."""
    shape = tuple(site.weight.shape)
    return (shape[0], shape[2], shape[1]) if is_transposed(site) else shape


def _obstacle(model: nn.Module, site: Site, names: Mapping[Tensor, list[str]]) -> str | None:
    """None if the layer can have an adapter. Otherwise the kind of layer, for the error message."""
    layer, (block, _, end) = site.layer, site.name.rpartition(".")
    if isinstance(layer, CustomExperts):
        return "experts with a dispatcher of your own,"
    if is_stack(site):
        return None if isinstance(layer, RoutedExperts) or is_stacked_experts(layer) else type(layer).__name__
    if layer is getattr(model, "get_output_embeddings", lambda: None)():
        return _OUTPUT
    if end in ("gate", "router") and hasattr(model.get_submodule(block), "experts"):
        return _ROUTER
    if len(names[site.weight]) > 1:
        return f"tied {type(layer).__name__}"
    return None if type(layer) is nn.Linear or isinstance(layer, SplitLinear) else type(layer).__name__


def _spellings(site: Site, obstacle: str | None) -> Iterator[str]:
    """Every name by which a target can select the site. A stack also has the names of the matrices in it."""
    block, _, end = site.name.rpartition(".")
    yield site.name
    if is_stack(site):
        yield from (f"{block}.{part}" for parts in EXPERT_PARTS.get(end, ()) for part in parts)
    if is_stack(site) or (isinstance(site.layer, nn.Linear) and obstacle not in (_OUTPUT, _ROUTER)):
        yield from (f"{block}.{name}" for name, ends in _MEGATRON_NAMES.items() if end in ends)
        yield ALL_LINEAR


def targeted_sites(model: nn.Module, config: LoraConfig) -> list[Site]:
    """Refuses a target that names nothing, or a layer that cannot have an adapter."""
    sites, names = weight_sites(model), parameter_names(model)
    obstacles = {name: _obstacle(model, site, names) for name, site in sites.items()}
    spellings = {name: list(_spellings(site, obstacles[name])) for name, site in sites.items()}
    config.check_targets(obstacles, spellings.__getitem__)
    chosen = []
    for name, site in sites.items():
        if not (ends := {each.rpartition(".")[2] for each in spellings[name] if config.names(each)}):
            continue
        if is_stack(site) and name.endswith(".gate_up_proj") and any(ends <= half for half in _HALVES):
            raise ConfigError(
                f"{named('--lora-target-modules')} has {min(ends)}, which is only half of {name}; name both gate_proj "
                "and up_proj, or neither"
            )
        chosen.append(site)
    return chosen
