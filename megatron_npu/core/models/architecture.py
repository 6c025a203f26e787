"""What a model computes, however its options spell it and whatever its layout."""

import collections
import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from megatron_npu.core.models.block_kind import BlockKind, from_options
from megatron_npu.core.models.delta_net import DeltaNet
from megatron_npu.core.models.mixers import Attention, LatentAttention, mixer_of
from megatron_npu.core.models.mlps import DenseMLP, MoE, mlp_of
from megatron_npu.core.models.shortcut import ShortcutMoE, with_shortcut
from megatron_npu.core.models.sparse_mixer import SparseLatentAttention, with_indexer
from megatron_npu.core.transformer.layer_options import WINDOW_OPTIONS
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.options import options_of

_BLOCKS = (Attention, DeltaNet, LatentAttention, SparseLatentAttention, DenseMLP, MoE, ShortcutMoE)
# Options without a field: they only decide the number and the kinds of the layers, or other options' values.
_FOLDED = {
    *("num_layers", "noop_layers", "moe_layer_freq", "first_k_dense_replace", "n_shared_experts", "norm_topk_prob"),
    *("full_attention_interval", "linear_attention_freq", "index_topk_freq", "index_skip_topk_offset", *WINDOW_OPTIONS),
}


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """What one layer computes. Its `mixer` is attention or DeltaNet."""

    mixer: BlockKind
    mlp: BlockKind
    normalization: str
    layernorm_epsilon: float

    @property
    def sublayers(self) -> tuple["LayerKind", ...]:
        """Each pair of a mixer and an MLP. Most layers are one such pair."""
        return self, *(dataclasses.replace(self, mlp=mlp) for mlp in self.mlp.later_mlps)

    def products(self, seq_length: int) -> float:
        return sum(pair.mixer.products(seq_length) + pair.mlp.products(seq_length) for pair in self.sublayers)


def layer_of(options: SimpleNamespace, slot: int, number: int) -> LayerKind:
    """`slot` counts no-op layers too, and `number` does not. Both count from 0."""
    mixer = with_indexer(mixer_of(options, number), options, number)
    return from_options(LayerKind, options, mixer=mixer, mlp=with_shortcut(mlp_of(options, slot), options))


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Models with equal architectures compute the same from the same weights."""

    layers: tuple[LayerKind, ...]  # without no-op layers
    slots: tuple[int, ...] = dataclasses.field(compare=False)  # their global indices, which count no-op layers too
    mtp_layer: LayerKind  # MTP's layers are like the last layer
    mtp_num_layers: int
    hidden_size: int
    padded_vocab_size: int | None
    untie_embeddings_and_output_weights: bool | None
    position_embedding_type: str | None
    # Every other option that changes the model, by name: RoPE's, and any that a fork has added.
    other_options: Mapping[str, Any]

    @classmethod
    def of(cls, config: TransformerConfig, **model_options: Any) -> "Architecture":
        """The vocabulary and the positions are GPTModel's arguments, and None unless `model_options` gives them."""
        values = dict.fromkeys(("padded_vocab_size", "untie_embeddings_and_output_weights", "position_embedding_type"))
        for part in (config.our_view(), config.features):
            # Base classes count too, since a subclass that gives a field a new default drops its declaration.
            declared = options_of(*filter(dataclasses.is_dataclass, type(part).__mro__))
            values |= {field.name: getattr(part, field.name) for field, spec in declared if spec.changes_model}
        for name in ("activation_func", "softmax_scale", "rope_scaling", "rotary_seq_len_interpolation_factor"):
            values[name] = getattr(config, name)
        return cls.of_options(values | {"swiglu": config.gated_linear_unit} | model_options)

    @classmethod
    def of_options(cls, values: Mapping[str, Any]) -> "Architecture":
        """`values` has each option that changes the model. They need not have been validated."""
        options = SimpleNamespace(**values)
        slots = sorted(set(range(options.num_layers)).difference(options.noop_layers or ()))
        layers = tuple(layer_of(options, slot, number) for number, slot in enumerate(slots))
        last = layers[-1] if layers else layer_of(options, 0, 0)
        known = _FOLDED | {field.name for kind in (cls, LayerKind, *_BLOCKS) for field in dataclasses.fields(kind)}
        return from_options(
            cls,
            options,
            layers=layers,
            slots=tuple(slots),
            mtp_layer=dataclasses.replace(last, mixer=last.mixer.in_mtp()),
            mtp_num_layers=options.mtp_num_layers or 0,
            other_options={name: value for name, value in values.items() if name not in known},
        )

    @property
    def twice_hidden_size(self) -> int:
        return 2 * self.hidden_size

    def layer_at(self, slot: int) -> LayerKind | None:
        """The layer with this global index, or None if that is a no-op layer."""
        return self.layers[self.slots.index(slot)] if slot in self.slots else None

    def settings(self) -> dict[str, Any]:
        """The options in effect, by name. Those of a kind of block that the model lacks are left out."""
        by_layer = collections.defaultdict(list)
        for layer in self.layers or [self.mtp_layer]:
            for name, value in (vars(layer) | vars(layer.mixer) | vars(layer.mlp)).items():
                by_layer[name].append(value)
        found = {"num_layers": len(self.layers), "num_moe_experts": None} | vars(self) | dict(self.other_options)
        found |= {name: values[0] if len(set(values)) == 1 else values for name, values in by_layer.items()}
        if "linear_num_key_heads" in found:
            found["linear_attention_freq"] = [int(isinstance(layer.mixer, DeltaNet)) for layer in self.layers]
        if found["num_moe_experts"]:
            found["moe_layer_freq"] = [int(isinstance(layer.mlp, MoE)) for layer in self.layers]
        parts = ("layers", "slots", "mtp_layer", "other_options", "mixer", "mlp")
        return {name: value for name, value in found.items() if name not in parts}


def flops_per_token(config: TransformerConfig, vocab_size: int, seq_length: int, is_frozen: bool = False) -> float:
    """Matmuls and causal attention, forward and backward. Recomputation is not counted, nor are LoRA's adapters."""
    model = Architecture.of(config)
    hidden, depths = model.hidden_size, model.mtp_num_layers
    layers = (*model.layers, *[model.mtp_layer] * depths)
    blocks, with_weights = (sum(layer.products(length) for layer in layers) for length in (seq_length, 0))
    outputs = (1 + depths) * hidden * vocab_size + depths * 2 * hidden * hidden
    # A multiply and an add for each product, once forward and twice backward. A frozen weight has no gradient.
    return 6.0 * (blocks + outputs) - 2.0 * (with_weights + outputs) * is_frozen
