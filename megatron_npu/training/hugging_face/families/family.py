"""What a family of models declares. Loading and exporting read the same declaration."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

from megatron_npu.core.models.architecture import LayerKind
from megatron_npu.training.hugging_face.families.rules import STACKED_MOE_MLP, MtpNames, Part, Rule, standard_parts
from megatron_npu.training.hugging_face.families.windows import Windows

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
    windows: Windows | None = None
    # For keys that are not the plain value of an option. `read_more` adds their options, and yields what is not
    # supported. `describe_more` gives their values from the settings and the `layers` of an Architecture, which may
    # be of any family.
    read_more: Callable[[Config, dict[str, Any]], Iterable[str]] = lambda config, options: ()
    describe_more: Callable[[dict[str, Any]], Config] = lambda settings: {}
    other_names: tuple[str, ...] = ()  # MindSpeed-LLM's, for --model-type-hf; a variant does not inherit them
    wrappers: tuple[str, ...] = ()  # types of larger models, whose `text_config` describes one of this family

    # By kind, rules that add to the usual ones. Of several that hold for one of our tensors, the last wins.
    rules: dict[type, tuple[Rule, ...]] = dataclasses.field(default_factory=dict)
    renames: dict[str, str] = dataclasses.field(default_factory=dict)  # pieces of their names, between dots
    parts: Callable[[LayerKind], Iterable[Part]] = standard_parts
    mtp: MtpNames | None = None
    dropped: tuple[str, ...] = ()  # prefixes of the tensors in their files that our model leaves out
    # Other ways in which files name the tensors, each as the fields that it replaces. Exports use none of them.
    other_spellings: tuple[dict[str, Any], ...] = ()
    # The same for exported adapters, where peft does not translate the names of files into those in memory.
    peft_spelling: dict[str, Any] = dataclasses.field(default_factory=dict)
    # How transformers' `state_dict()` differs further. Its experts are always stacked.
    memory_spelling: dict[str, Any] = dataclasses.field(default_factory=dict)

    def variant(self, model_type: str, class_name: str, without: Iterable[str] = (), **changes: Any) -> "Family":
        """Another family like this one. Dictionaries add to this one's, and other values replace its own.

        `without` names keys that this one's dictionaries lose first.
        """
        merged = {
            name: {key: value for key, value in old.items() if key not in without} | changes.get(name, {})
            for name, old in vars(self).items()
            if isinstance(old, dict)
        }
        merged["rules"] |= {kind: self.rules.get(kind, ()) + new for kind, new in changes.get("rules", {}).items()}
        changes.setdefault("other_names", ())
        return dataclasses.replace(self, model_type=model_type, class_name=class_name, **changes | merged)

    def is_named(self, name: str | None) -> bool:
        """Whether `name` is one of this family's names, whatever its case and punctuation."""
        given, *own = (re.sub(r"[-_.]", "", x.lower()) for x in (name or "", self.model_type, *self.other_names))
        return given in own

    def spellings(self) -> list["Family"]:
        """This family under each set of names that its files may have, the usual one first."""
        others = filter(None, (*self.other_spellings, self.peft_spelling, self.memory_spelling))
        named = [self, *(dataclasses.replace(self, **changes) for changes in others)]
        return named + [each.with_stacked_experts() for each in named if each.moe_mlp]

    def in_memory(self) -> "Family":
        """This family under the names that transformers' models have in their `state_dict()`."""
        family = dataclasses.replace(self, **self.peft_spelling | self.memory_spelling)
        return family.with_stacked_experts() if family.moe_mlp else family

    def with_stacked_experts(self) -> "Family":
        is_stacked = any(rule.is_stacked for rule in self.moe_mlp)
        return self if is_stacked else dataclasses.replace(self, moe_mlp=STACKED_MOE_MLP)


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
