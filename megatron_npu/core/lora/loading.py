"""Loads stored adapters into a model's adapters, or merges them into its weights, on any layout."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.lora.config import LoraConfig, fused_name
from megatron_npu.core.lora.factors import widened, with_one_a
from megatron_npu.core.lora.transform import Model, Site, chunks_of, lora_config_of, sites_of
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.core.parameters.sharding import global_name, sharding_of
from megatron_npu.errors import CheckpointError, ConfigError

# By a module's global name, a function that reads its whole factors. A rank reads only those of its own layers.
Adapters = Mapping[str, Callable[[], LowRank]]


def _matrices(adapters: Adapters, config: LoraConfig) -> dict[str | None, list[str]]:
    """The stored modules, in groups that share an A here."""
    groups = collections.defaultdict(list)
    for module in sorted(adapters):
        groups[config.adapted_as(module)].append(module)
    if left_out := groups.get(None):
        ends = " ".join(sorted({fused_name(module).rpartition(".")[2] for module in left_out}))
        raise ConfigError(
            f"there is an adapter to load for {left_out[0]}, which --lora-target-modules does not name; add {ends} if "
            "those are linear layers of attention or an MLP, or drop that flag to merge the adapters into the weights"
        )
    return groups


def _read(adapters: Adapters, modules: list[str]) -> dict[str, LowRank]:
    return dict(zip(modules, with_one_a([adapters[module]() for module in modules]), strict=True))


def needed_rank(adapters: Adapters, config: LoraConfig) -> int:
    """The `least_rank` that the model's adapters need for `load_adapters` to load these."""
    return max((_read(adapters, group)[group[0]].rank for group in _matrices(adapters, config).values()), default=0)


def check_shape(module: str, factors: LowRank, shape: tuple[int, ...]) -> None:
    if factors.shape != shape:
        raise CheckpointError(
            f"the adapter of {module} is for a weight of shape {list(factors.shape)}, and the model's is "
            f"{list(shape)}; load the model that it was trained on"
        )


def require_placed(adapters: Adapters, *modules: Iterable[str]) -> None:
    if lacking := sorted(set(adapters).difference(*modules)):
        raise CheckpointError(
            f"there is an adapter for {lacking[0]}, and the model has no such layer; load the model that it was "
            "trained on"
        )


def _set_a(own: Tensor, a: Tensor) -> None:
    """Rows that are not stored, or are stored as zeros, keep their random values, or they would never train."""
    is_used = a.any(-1, keepdim=True).to(own.device)
    for box in sharding_of(own).boxes:
        view = box.view(own)
        view.copy_(torch.where(is_used[box.region[:-1]], a[box.region].to(view), view))


def _load_matrix(sites: list[Site], stored: dict[str, LowRank]) -> None:
    for site in sites:
        assert site.adapter is not None
        own = site.adapter.factors
        own.b.zero_()
        if (factors := stored.get(site.name)) is None:
            continue
        check_shape(site.name, factors, sharding_of(site.weight).global_shape)
        a, b, _ = widened(site.name, factors, own)
        _set_a(own.a, a)
        for box in sharding_of(own.b).boxes:
            box.view(own.b).copy_(b[box.region])


@torch.no_grad()
def load_adapters(model: Model, adapters: Adapters) -> None:
    """Make the model's adapters compute what these do, whatever their scale. All ranks must call it."""
    if (config := lora_config_of(model)) is None:
        raise ConfigError("the model has no adapters to load into; call apply_lora first, or merge_adapters instead")
    groups, sites = _matrices(adapters, config), collections.defaultdict(list)
    for site in sites_of(model):
        if site.adapter is not None:
            sites[config.adapted_as(site.name)].append(site)
    require_placed(adapters, *ranks.gather_on_all({site.name for own in sites.values() for site in own}))
    with ranks.together("load the adapters"):
        for name, own in sites.items():
            _load_matrix(own, _read(adapters, groups.get(name, [])))


def _weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    for chunk in chunks_of(model):
        for name, param in chunk.named_parameters():
            yield global_name(chunk, name).removesuffix(".weight"), param


@torch.no_grad()
def merge_adapters(model: Model, adapters: Adapters) -> None:
    """Add the adapters to the model's weights, in fp32. All ranks must call it."""
    weights = collections.defaultdict(list)
    for module, weight in _weights(model):
        weights[module].append(weight)
    require_placed(adapters, *ranks.gather_on_all(set(weights)))
    with ranks.together("merge the adapters"):
        for module in weights.keys() & adapters.keys():
            factors = adapters[module]()
            for weight in weights[module]:
                check_shape(module, factors, sharding_of(weight).global_shape)
                for box in sharding_of(weight).boxes:
                    factors.add_to_(box.view(weight), box.region)
