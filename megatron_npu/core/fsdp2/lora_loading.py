"""Loads stored adapters into a sharded transformers model: into its own adapters, or merged into its weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.fsdp2.lora import adapters_of
from megatron_npu.core.fsdp2.lora_targets import is_stack, is_transposed, matrix_shape, weight_sites
from megatron_npu.core.fsdp2.structure import parameter_names
from megatron_npu.core.fsdp2.tensors import local, local_region
from megatron_npu.core.lora.factors import widened
from megatron_npu.core.lora.loading import Adapters, check_shape, require_placed
from megatron_npu.core.lora.transform import Site
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import ConfigError, named


def _read(adapters: Adapters, site: Site) -> LowRank:
    check_shape(site.name, factors := adapters[site.name](), matrix_shape(site))
    return factors


def merge_into_(weight: Tensor, site: Site, factors: LowRank) -> Tensor:
    """`weight` is the site's, whole or as a DTensor."""
    own, region = local(weight), local_region(weight)
    if is_transposed(site):
        own, region = own.mT, (region[0], region[2], region[1])
    factors.add_to_(own, region)
    return weight


def mergeable_sites(model: nn.Module) -> dict[str, Site]:
    """Linears, experts and routers, unless their weight is tied to another."""
    names = parameter_names(model)
    return {
        name: site
        for name, site in weight_sites(model).items()
        if len(names[site.weight]) == 1
        and (is_stack(site) or isinstance(site.layer, nn.Linear) or name.endswith((".gate", ".router")))
    }


def require_targeted(adapters: Adapters, targeted: Mapping[str, object]) -> None:
    if left_out := sorted(adapters.keys() - targeted.keys()):
        ends, key = " ".join(sorted({name.rpartition(".")[2] for name in left_out})), named("--lora-target-modules")
        raise ConfigError(
            f"there is an adapter to load for {left_out[0]}, which {key} does not name; add {ends} if those are linear "
            "layers of attention or an MLP, or give no targets to merge the adapters into the weights"
        )


@torch.no_grad()
def load_adapters(model: nn.Module, adapters: Adapters) -> None:
    """Make the model's adapters compute what these do, whatever their scale. All ranks must call it."""
    own_adapters = {site.name: (site, own) for site, own in adapters_of(model)}
    require_targeted(adapters, own_adapters)
    with ranks.together("load the adapters"):
        for name, (site, own) in own_adapters.items():
            local(own.b).zero_()
            if name in adapters:
                a, b, _ = widened(name, _read(adapters, site), own)
                own_a, region = local(own.a), local_region(own.a)
                # Rows that are stored as zeros keep their random values, or they would never train.
                is_used = a.any(-1, keepdim=True)[region[:-1]].to(own_a.device)
                own_a.copy_(torch.where(is_used, a[region].to(own_a), own_a))
                local(own.b).copy_(b[local_region(own.b)])


@torch.no_grad()
def merge_adapters(model: nn.Module, adapters: Adapters) -> None:
    """Add them to the model's weights, in fp32. All ranks must call it."""
    require_placed(adapters, sites := mergeable_sites(model))
    with ranks.together("merge the adapters"):
        for site in map(sites.__getitem__, adapters):
            merge_into_(site.weight, site, _read(adapters, site))
