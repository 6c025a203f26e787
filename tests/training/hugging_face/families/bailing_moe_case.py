"""Ling 2 has no class in transformers, so it is held against this plain model, which has the names of its files."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.training.hugging_face.families.case import Case


def _holder(**children):
    module = nn.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def _mlp(hidden, width):
    gate, up, down = (nn.Linear(*sizes, bias=False) for sizes in ((hidden, width), (hidden, width), (width, hidden)))
    return _holder(gate_proj=gate, up_proj=up, down_proj=down)


def _swiglu(mlp, x):
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


class Ling(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = c = SimpleNamespace(**config)
        layers = nn.ModuleList(self._layer(number) for number in range(c.num_hidden_layers))
        embedding = nn.Embedding(c.vocab_size, c.hidden_size)
        self.model = _holder(word_embeddings=embedding, layers=layers, norm=self._norm(c.hidden_size))
        self.lm_head = nn.Linear(c.hidden_size, c.vocab_size, bias=False)

    def _norm(self, width):
        return nn.RMSNorm(width, self.config.rms_norm_eps)

    def _layer(self, number):
        c, hidden = self.config, self.config.hidden_size
        heads = c.num_attention_heads + 2 * c.num_key_value_heads
        attention = _holder(
            query_key_value=nn.Linear(hidden, heads * c.head_dim, bias=c.use_qkv_bias),
            query_layernorm=self._norm(c.head_dim),
            key_layernorm=self._norm(c.head_dim),
            dense=nn.Linear(c.num_attention_heads * c.head_dim, hidden, bias=False),
        )
        mlp = _mlp(hidden, c.intermediate_size)
        if number >= c.first_k_dense_replace:
            mlp = _holder(
                gate=nn.Linear(hidden, c.num_experts, bias=False),
                experts=nn.ModuleList(_mlp(hidden, c.moe_intermediate_size) for _ in range(c.num_experts)),
                shared_experts=_mlp(hidden, c.moe_intermediate_size * c.num_shared_experts),
            )
            mlp.gate.register_buffer("expert_bias", torch.zeros(c.num_experts))
        norms = {name: self._norm(hidden) for name in ("input_layernorm", "post_attention_layernorm")}
        return _holder(attention=attention, mlp=mlp, **norms)

    def _turned(self, x):
        """x is [batch, position, head, channel]."""
        half = int(self.config.head_dim * self.config.partial_rotary_factor) // 2
        angles = torch.arange(x.shape[1])[:, None, None] / self.config.rope_theta ** (torch.arange(half) / half)
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones(()), angles)
        return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], -1)

    def _attend(self, attention, x):
        heads, groups = self.config.num_attention_heads, self.config.num_key_value_heads
        q, k, v = (
            attention.query_key_value(x).unflatten(-1, (-1, self.config.head_dim)).split([heads, groups, groups], 2)
        )
        q, k = self._turned(attention.query_layernorm(q)), self._turned(attention.key_layernorm(k))
        k, v = (each.repeat_interleave(heads // groups, 2) for each in (k, v))
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / self.config.head_dim**0.5
        weights = (scores + torch.full(scores.shape[2:], -torch.inf).triu(1)).softmax(-1)
        return attention.dense(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))

    def _experts(self, moe, x):
        c, scores = self.config, moe.gate(x).sigmoid()
        biased = (scores.detach() + moe.gate.expert_bias).unflatten(-1, (c.n_group, -1))
        merits = biased.topk(2).values.sum(-1)
        is_open = merits >= merits.topk(c.topk_group).values[..., -1:]
        biased = biased.where(is_open[..., None], -torch.inf).flatten(-2)
        weights = scores * (biased >= biased.topk(c.num_experts_per_tok).values[..., -1:])
        weights = c.routed_scaling_factor * weights / weights.sum(-1, keepdim=True)
        routed = sum(weights[..., [number]] * _swiglu(expert, x) for number, expert in enumerate(moe.experts))
        return routed + _swiglu(moe.shared_experts, x)

    def prepare_inputs_for_generation(self):
        """peft looks for this."""

    def forward(self, input_ids, labels=None, **unused):
        x = self.model.word_embeddings(input_ids)
        for layer in self.model.layers:
            x = x + self._attend(layer.attention, layer.input_layernorm(x))
            mlp = self._experts if hasattr(layer.mlp, "experts") else _swiglu
            x = x + mlp(layer.mlp, layer.post_attention_layernorm(x))
        logits = self.lm_head(self.model.norm(x))
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return SimpleNamespace(logits=logits, loss=loss)

    def save_pretrained(self, folder):
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(vars(self.config)))

    @classmethod
    def from_pretrained(cls, folder, **options):
        model = cls(json.loads((folder / "config.json").read_text()))
        return model, model.load_state_dict(load_file(folder / "model.safetensors"))._asdict()


LING = {"architectures": ["BailingMoeV2ForCausalLM"], "head_dim": 16, "partial_rotary_factor": 0.5, "rope_theta": 600}
LING |= {"rms_norm_eps": 1e-3, "use_qkv_bias": True, "use_qk_norm": True, "use_bias": False, "first_k_dense_replace": 1}
LING |= {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "num_shared_experts": 2}
LING |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "score_function": "sigmoid"}
CASES = [Case("bailing_moe", "bailing_moe", LING, reference=Ling)]
