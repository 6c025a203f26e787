"""Muon and AdamW on whole tensors, in float64 and one matrix at a time. It knows the weights by their names alone."""

import math

import torch

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
SIMPLE = [(3.4445, -4.7750, 2.0315)] * 5


def direction(matrix, options):
    outputs, inputs = matrix.shape
    x = (matrix.T if outputs > inputs else matrix) / max(matrix.norm(), 1e-7)
    for a, b, c in (SIMPLE if options.muon_coefficient_type == "simple" else QUINTIC)[: options.muon_num_ns_steps]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    scales = {
        "spectral": math.sqrt(max(outputs, inputs)),
        "unit_rms_norm": math.sqrt(outputs / inputs),
        "shape_scaling": math.sqrt(max(1, outputs / inputs)),
    }
    return scales[options.muon_scale_mode] * options.muon_extra_scale_factor * (x.T if outputs > inputs else x)


def rows_of_matrices(name, count, config, options):
    rows = torch.arange(count)
    if name.endswith(("linear_fc1.weight", "linear_fc1.lora.b")) and config.gated_linear_unit:
        return rows.chunk(2)
    if name.endswith(("linear_qkv.weight", "linear_qkv.lora.b")) and options.muon_split_qkv:
        heads = rows.view(config.num_query_groups, -1, config.kv_channels)
        queries = (heads[:, :-2:2], heads[:, 1:-2:2]) if config.attention_output_gate else (heads[:, :-2],)
        return *(part.flatten() for part in queries), heads[:, -2].flatten(), heads[:, -1].flatten()
    return [rows]


class Reference:
    def __init__(self, weights, config, options):
        self.weights = {name: whole.detach().double().clone() for name, whole in weights.items()}
        self.momenta = {name: torch.zeros_like(whole) for name, whole in self.weights.items()}
        self.config, self.options = config, options
        vectors = [name for name, x in self.weights.items() if x.dim() < 2 or name.endswith(".bias")]
        others = vectors + [name for name in weights if "embeddings" in name or "output_l" in name]
        self.matrices = [name for name in weights if name not in others]
        groups = [
            {"params": [self.weights[name]], "weight_decay": options.weight_decay * (name not in vectors)}
            for name in others
        ]
        self.adam = groups and torch.optim.AdamW(groups, options.lr, eps=options.adam_eps)

    def step(self, grads):
        """Returns the norm."""
        options, decay = self.options, self.options.muon_momentum
        norm = math.hypot(*(grad.double().norm() for grad in grads.values()))
        for name, whole in self.weights.items():
            whole.grad = grads[name].double() * min(1, options.clip_grad / (norm + 1e-6))
        if self.adam:
            self.adam.step()
        for name in self.matrices:
            whole = self.weights[name]
            ahead = self.momenta[name] = decay * self.momenta[name] + (1 - decay) * whole.grad
            if options.muon_nesterov:
                ahead = decay * ahead + (1 - decay) * whole.grad
            whole *= 1 - options.lr * options.weight_decay
            for weight, x in zip(whole, ahead, strict=True) if whole.dim() == 3 else [(whole, ahead)]:
                for rows in rows_of_matrices(name, len(x), self.config, options):
                    weight[rows] -= options.lr * direction(x[rows], options)
        return norm
