"""Models that MindSpeed-LLM trains and whose blocks we lack. They are refused by name."""

from typing import NamedTuple

_FSDP2 = "`megatron-npu fsdp2` trains transformers' own class of it"
_OWN_CODE = "`megatron-npu fsdp2` may train it with the code in its folder, if you set model.trust_remote_code"


class OtherModel(NamedTuple):
    name: str
    lacks: str
    specs: tuple[str, ...]  # MindSpeed-LLM's
    model_types: tuple[str, ...]
    has_class: bool  # transformers has a causal language model for it, which the FSDP2 engine trains

    def refusal(self) -> str:
        fix = _FSDP2 if self.has_class else _OWN_CODE
        return f"{self.name} is not supported, since it needs {self.lacks}; {fix}"


OTHER_MODELS = (
    OtherModel("Phi-MoE", "the SparseMixer router", ("phi35_moe_spec",), ("phimoe",), True),
    OtherModel("PLM", "its own form of latent attention", ("plm_spec",), ("plm",), False),
    OtherModel("Mamba", "state-space layers", ("mamba_spec",), ("mamba", "mamba2"), True),
    OtherModel("Step", "RoPE, heads and clamps that vary by layer", (), ("step3p5", "step3p7"), False),
    OtherModel(
        "DeepSeek-V4", "hyper-connections and compressed attention", ("deepseek4_spec",), ("deepseek_v4",), True
    ),
)
