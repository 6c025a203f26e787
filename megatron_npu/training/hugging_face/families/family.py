"""What a family of models declares. Loading and exporting read the same declaration."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from megatron_npu.training.hugging_face.families.rules import Rule

Config = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    settings: dict[str, str]  # config key: option
    opposites: dict[str, str]  # config key: the option that negates it
    fixed: dict[str, Any]  # options that the family decides
    defaults: Config  # what a key means when it is left out
    required: Config  # keys of which we support only this value
    aliases: dict[str, str]  # other spelling: config key
    nullable: tuple[str, ...] = ()  # keys whose null is a value, and does not mean the default
    moe_mlp: tuple[Rule, ...] = ()
    is_moe_layer: Callable[[Config, int], bool] = lambda config, layer: True
    has_window: Callable[[Config], bool] = lambda config: False
    # For keys that are not the plain value of an option. The first adds their options, and yields what is not
    # supported. The second gives their values from an Architecture's settings.
    read_more: Callable[[Config, dict[str, Any]], Iterable[str]] = lambda config, options: ()
    describe_more: Callable[[dict[str, Any]], Config] = lambda settings: {}

    def variant(self, model_type: str, class_name: str, **changes: Any) -> "Family":
        """Another family like this one. Dictionaries add to this one's, and other values replace its own."""
        merged = {name: getattr(self, name) | new for name, new in changes.items() if isinstance(new, dict)}
        return dataclasses.replace(self, model_type=model_type, class_name=class_name, **changes | merged)


# What the families have in common.
DECODER = Family(
    model_type="",
    class_name="",
    settings={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "intermediate_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "vocab_size": "padded_vocab_size",
        "rms_norm_eps": "layernorm_epsilon",
        "rope_theta": "rotary_base",
        "max_position_embeddings": "max_position_embeddings",
        "attention_dropout": "attention_dropout",
    },
    opposites={"tie_word_embeddings": "untie_embeddings_and_output_weights"},
    fixed={
        "normalization": "RMSNorm",
        "swiglu": True,
        "position_embedding_type": "rope",
        "group_query_attention": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
    },
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 32768,
        "attention_dropout": 0.0,
        "tie_word_embeddings": False,
    },
    required={"hidden_act": "silu", "partial_rotary_factor": 1.0, "is_causal": True, "per_layer_config": {}},
    aliases={},
)
