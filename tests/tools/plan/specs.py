"""Layers for `--spec` whose gradients are wrong on purpose."""

import dataclasses

import torch

from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.transformer.norm import Norm
from megatron_npu.core.transformer.transformer_layer import TransformerLayer


class ForgetsItsPartners(Norm):
    """Under sequence parallelism each rank sees a part of the gain's gradient, and nothing says so."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(config, hidden_size, eps)
        self.gain = torch.nn.Parameter(torch.ones(hidden_size))

    def forward(self, x):
        return super().forward(x) * self.gain


class DoublesItsGradient(ForgetsItsPartners):
    """On every layout alike."""

    def forward(self, x):
        return Norm.forward(self, x) * (2 * self.gain - self.gain.detach())


class LosesAPath(ForgetsItsPartners):
    """Half of the gain gets no gradient, which no step along the gradient can show."""

    def forward(self, x):
        return Norm.forward(self, x) * torch.cat([self.gain[:16], self.gain[16:].detach()])


class GatesLayer20(TransformerLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.layer_number == 20:
            self.gate = torch.nn.Parameter(torch.ones(1))


def _with_norm(norm):
    spec = get_gpt_layer_local_spec()
    spec.submodules.pre_mlp_layernorm = norm
    return spec


partial, doubled, incomplete = map(_with_norm, (ForgetsItsPartners, DoublesItsGradient, LosesAPath))
late = dataclasses.replace(get_gpt_layer_local_spec(), module=GatesLayer20)
