"""Whether each named part of a layer keeps its activations, computes them again in backward, or offloads them.

A module names a part in one line, with `run`, `output_of`, `saved_by` or `saved_as`. `PartChoices.of` alone reads the
flags, for the model and for `plan` alike.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.features import SWAP_MODULES, swapped_modules
from megatron_npu.core.tensor_parallel.offload import Offload
from megatron_npu.core.tensor_parallel.random import checkpoint
from megatron_npu.core.tensor_parallel.saved_tensors import (
    fetched_before,
    offloading,
    recomputed_when_needed,
    saved_by,
    saves_for_later,
)
from megatron_npu.core.transformer.stage_layers import stage_layers
from megatron_npu.core.transformer.transformer_config import TransformerConfig

_NORMS = {"attn_norm", "mlp_norm"}


def layer_place(config: TransformerConfig, index: int, chunk: int, chunks: int) -> int:
    """The position of a chunk's layer `index` in the order in which flags such as --recompute-num-layers count."""
    return index * chunks + chunk if config.features.enable_recompute_layers_per_pp_rank else index


def _recomputed_by_name(config: TransformerConfig) -> set[str]:
    parts = {name for name in ("core_attn", "mlp", "moe", "moe_act", "mla_up_proj") if config.recomputes(name)}
    if "mla_up_proj" in parts:  # that recomputes the core too
        parts.discard("core_attn")
    return parts | (_NORMS if config.recomputes("layernorm") else set())


def _offloaded_by_name(config: TransformerConfig) -> set[str]:
    parts = set(config.offload_modules or ()) if config.fine_grained_activation_offloading else set()
    if config.features.mla_swap_core_attn_out and config.multi_latent_attention:
        parts.add("attn_proj")  # whose input is attention's output
    return parts


@dataclasses.dataclass(frozen=True)
class PartChoices:
    """The parts of one layer that do not simply keep their activations. The part `layer` is the whole of it.

    A part may be in both sets. It then keeps only its inputs, and keeps those on the host.
    """

    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()

    @property
    def has_second_pass(self) -> bool:
        """Whether more is recomputed than the outputs of single ops."""
        return bool(self.recomputed - {"activation", "moe_act", *_NORMS})

    @classmethod
    def of(cls, config: TransformerConfig, place: int | None) -> "PartChoices":
        """`place` is the layer's `layer_place`. With None, as for MTP layers, no count of layers includes the layer."""
        features, method, granularity = config.features, config.recompute_method, config.recompute_granularity
        recomputed, offloaded = _recomputed_by_name(config), _offloaded_by_name(config)
        counts_mlps = features.swap_attention and granularity is None and config.recompute_num_layers is not None
        count = (config.recompute_num_layers or 0) if counts_mlps or granularity == "full" else 0
        is_counted = count > 0 and (method == "uniform" or (place is not None and place < count))

        def is_among_next(layers: int | None) -> bool:
            return layers is None or (not is_counted and place is not None and place < count + layers)

        if is_counted:
            recomputed |= {"mlp", "moe"} if counts_mlps else {"layer"}
        if features.recompute_activation_function and is_among_next(features.recompute_activation_function_num_layers):
            recomputed |= {"activation", "moe_act"}
        if features.recompute_norm and "layer" not in recomputed and is_among_next(features.recompute_norm_num_layers):
            recomputed |= _NORMS
        if features.swap_attention and (is_counted or not (counts_mlps and method == "block")):
            offloaded |= {SWAP_MODULES[name] for name in swapped_modules(features) if name in SWAP_MODULES}
        # All that attention keeps in a recomputed layer is that layer's input.
        if "layer" in recomputed and (features.swap_layer_input or features.swap_attention):
            offloaded.add("layer")
        return cls(frozenset(recomputed), frozenset(offloaded))


class ActivationPolicy:
    """One for each layer. A module with parts holds one as `part_policy`, which its layer replaces with its own.

    It is also the module's `activations`. The standard modules never read that name, which a subclass may take.
    """

    def __init__(self, config: TransformerConfig, index: int | None = None) -> None:
        """`index` counts the layers of the chunk that is being built, from 0."""
        place = None
        if index is not None and index < len(stage_layers(config)):
            placement = parallel_state.get_stage_placement()
            place = layer_place(config, index, placement.chunk_of(parallel_state.get_current_stage()), placement.chunks)
        self.choices, self.place = PartChoices.of(config, place), place
        self._least_bytes = config.features.offload_min_bytes
        self._earlier: Sequence[ActivationPolicy] = ()
        self._latest: Offload | None = None  # only for the next layer's forward pass to link to

    def install_in(self, layer: torch.nn.Module) -> None:
        """Makes this the policy of every module in the layer."""
        for module in layer.modules():
            if policy_of(module) is not None:
                vars(module)["part_policy"] = self

    def set_earlier(self, earlier: Sequence["ActivationPolicy"]) -> None:
        """The policies of the chunk's earlier layers, whose offloaded tensors this layer's backward pass prefetches."""
        self._earlier = earlier

    def recomputes(self, part: str) -> bool:
        return part in self.choices.recomputed

    def layer_pass(self, layer: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Parts are offloaded only inside this context. Give the layer's output to `fetched_before`."""
        if not (self.choices.offloaded and saves_for_later()):
            return contextlib.nullcontext()
        earlier = next((policy._latest for policy in reversed(self._earlier) if policy._latest), None)
        self._latest = Offload(layer, self._least_bytes, earlier)
        return offloading(self._latest, self.choices.offloaded)

    def run(self, part: str, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function(*inputs)`. If the part is recomputed, only `inputs` are kept."""
        with saved_by(part):
            return checkpoint(function, False, *inputs) if self.recomputes(part) else function(*inputs)

    @contextlib.contextmanager
    def output_of(self, part: str, function: Callable[..., Tensor], *inputs: Tensor | None) -> Iterator[Tensor]:
        """For a cheap part without random numbers. If it is recomputed, no op inside the block keeps its output."""
        with saved_by(part):
            output = function(*inputs)
        with recomputed_when_needed(output, function, *inputs) if self.recomputes(part) else contextlib.nullcontext():
            yield output

    def recompute_layers(self, first: torch.nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Runs whole layers, of which `first` has this policy, and keeps only their `inputs`."""
        if "layer" not in self.choices.offloaded:
            return checkpoint(function, False, *inputs)
        with self.layer_pass(first), saved_by("layer"):
            return fetched_before(checkpoint(function, False, *inputs))


def policy_of(module: Any) -> ActivationPolicy | None:
    """None for a module that has no policy, as a user's may not."""
    return policy if isinstance(policy := getattr(module, "part_policy", None), ActivationPolicy) else None
