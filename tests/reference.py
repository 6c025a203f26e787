"""A plain serial GPT and MoE layer, written from the formulas with autograd alone. It shares no code with the package.

It computes in the dtype of its weights. They are a dict under the global names, in [out, in] orientation, with the
experts stacked on a first axis.
"""

import math

import torch
import torch.nn.functional as F


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def norm(x, weights, name, config, epsilon=None):
    if config.normalization == "LayerNorm":
        x = x - x.mean(-1, keepdim=True)
    epsilon = epsilon or config.layernorm_epsilon
    factor = weights[f"{name}.weight"] + config.layernorm_zero_centered_gamma
    scaled = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * factor
    return scaled + weights.get(f"{name}.bias", 0)


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def mlp(x, weights, config):
    inner = linear(x, weights, "linear_fc1")
    if config.gated_linear_unit:
        gate, up = inner.chunk(2, -1)
        if limit := config.activation_func_clamp_value:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return linear(config.activation_func(gate) * (up + config.glu_linear_offset), weights, "linear_fc2")
    return linear(config.activation_func(inner), weights, "linear_fc2")


def gain(factor, mscale):
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1


def yarn(width, base, factor, original, beta_fast=32, beta_slow=1, mscale=1, mscale_all_dim=0):
    """Each pair's frequency, and what multiplies cos and sin."""
    fast, slow = (width * math.log(original / (2 * math.pi * n)) / (2 * math.log(base)) for n in (beta_fast, beta_slow))
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
    ramp = [min(max((i - low) / (high - low + 0.001 * (high == low)), 0), 1) for i in range(width // 2)]
    frequencies = [base ** (-2 * i / width) * (1 - r + r / factor) for i, r in enumerate(ramp)]
    return torch.tensor(frequencies, dtype=torch.float64), gain(factor, mscale) / gain(factor, mscale_all_dim)


def rope(x, percent=1.0, base=10000, scaled=None, neighbours=False):
    """`scaled` is what `yarn` gives."""
    half = int(x.shape[-1] * percent) // 2
    frequencies, magnitude = scaled or (base ** (-torch.arange(half, dtype=torch.float64) / half), 1)
    angles = (torch.arange(len(x))[:, None] * frequencies)[:, None, None]
    cos, sin = ((magnitude * part).to(x.dtype) for part in (angles.cos(), angles.sin()))
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    if neighbours:
        even, odd = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        return torch.cat([torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2), rest], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def capped(x, cap):
    return cap * (x / cap).tanh() if cap else x


def windows(config):
    """For each layer that is not a no-op layer."""
    count = config.num_layers - len(config.features.noop_layers or ())
    width = config.interleave_sliding_window or config.sliding_window or (config.window_size or [-1])[0] + 1
    chosen = 2 if config.interleave_sliding_window else config.window_attn_skip_freq or [1] * count
    chosen = chosen if isinstance(chosen, list) else (([1] * (chosen - 1) + [0]) * count)[:count]
    return [width * each for each in chosen]


def attend(query, key, value, scale, mask, window=0, cap=None, sinks=None):
    scores = capped(torch.einsum("sbnd,tbnd->bnst", query, key) * scale, cap)
    hidden = torch.ones(len(query), len(query), dtype=torch.bool).triu(1) if mask is None else mask
    if window:
        hidden = hidden | torch.ones(len(query), len(query), dtype=torch.bool).tril(-window)
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bnst,tbnd->sbnd", scores.softmax(-1)[..., : len(key)], value).flatten(2)


def latent_attention(x, weights, config, mask):
    plain, width, heads = config.qk_head_dim, config.qk_pos_emb_head_dim, (*x.shape[:2], config.num_attention_heads, -1)
    factor = config.rotary_scaling_factor if config.rope_type == "yarn" else 1
    settings = config.max_position_embeddings, config.beta_fast, config.beta_slow, config.mscale, config.mscale_all_dim

    def turned(y):
        y = torch.cat([y[..., 0::2], y[..., 1::2]], -1) if config.mla_rope_interleave else y
        return rope(y, scaled=yarn(width, config.rotary_base, factor, *settings))

    def expanded(latent, kind):
        if config.qk_layernorm:
            latent = norm(latent, weights, f"{kind}_layernorm", config, config.mla_norm_epsilon)
        scale = (
            math.sqrt(config.hidden_size / latent.shape[-1]) if getattr(config, f"enable_mla_scale_{kind}_lora") else 1
        )
        return scale * linear(latent, weights, f"linear_{kind}_up_proj").view(heads)

    if config.q_lora_rank:
        query = expanded(linear(x, weights, "linear_q_down_proj"), "q")
    else:
        query = linear(x, weights, "linear_q_proj").view(heads)
    compressed = linear(x, weights, "linear_kv_down_proj")
    mixed, shared_key = expanded(compressed[..., :-width], "kv"), turned(compressed[:, :, None, -width:])
    query = torch.cat([query[..., :plain], turned(query[..., plain:])], -1)
    key = torch.cat([mixed[..., :plain], shared_key.expand(heads)], -1)
    scale = config.softmax_scale or gain(config.rotary_scaling_factor, config.mscale) ** 2 / math.sqrt(plain + width)
    return linear(attend(query, key, mixed[..., plain:], scale, mask), weights, "linear_proj")


def attention(x, weights, config, mask, rotary_percent, scaled=None, window=0):
    if config.multi_latent_attention:
        return latent_attention(x, weights, config, mask)
    length, batch, _ = x.shape
    per_group = config.num_attention_heads // config.num_query_groups
    mixed = linear(x, weights, "linear_qkv").view(length, batch, config.num_query_groups, -1, config.kv_channels)
    query, gate = mixed[:, :, :, :-2].flatten(2, 3), 1
    if config.attention_output_gate:
        query, gate = query[:, :, 0::2], query[:, :, 1::2].flatten(2).sigmoid()
    key, value = mixed[:, :, :, -2], mixed[:, :, :, -1]
    if config.qk_norm_over_all_heads:
        query = norm(query.flatten(2), weights, "q_layernorm", config).view(query.shape)
        key = norm(key.flatten(2), weights, "k_layernorm", config).view(key.shape)
    elif config.qk_layernorm:
        query, key = norm(query, weights, "q_layernorm", config), norm(key, weights, "k_layernorm", config)
    if rotary_percent:
        query, key = (
            rope(y, rotary_percent, scaled=scaled, neighbours=config.rotary_interleaved) for y in (query, key)
        )
    key, value = (y.repeat_interleave(per_group, 2) for y in (key, value))
    scale = 1 / math.sqrt(config.query_pre_attn_scalar or config.kv_channels)
    options = window, config.attn_logit_softcapping, weights.get("core_attention.sinks")
    return linear(attend(query, key, value, scale, mask, *options) * gate, weights, "linear_proj")


def choose(logits, bias, config):
    """One token's experts and their weights."""
    topk, is_sigmoid = config.moe_router_topk, config.moe_router_score_function == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(0) if config.moe_router_pre_softmax else logits
    merit = (scores + bias).tolist()
    allowed = range(len(merit))
    if config.moe_router_group_topk:
        size, best = len(merit) // config.moe_router_num_groups, topk // config.moe_router_group_topk
        groups = [range(first, first + size) for first in range(0, len(merit), size)]
        groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-best:]))
        allowed = [expert for group in groups[: config.moe_router_group_topk] for expert in group]
    experts = sorted(allowed, key=lambda expert: -merit[expert])[:topk]
    weights = scores[experts]
    if not is_sigmoid and not config.moe_router_pre_softmax:
        weights = weights.softmax(0)
    elif topk > 1 and (is_sigmoid or config.features.norm_topk_prob):
        weights = weights / weights.sum()
    return dict(zip(experts, weights * (config.moe_router_topk_scaling_factor or 1), strict=True))


def drop_beyond_capacity(choices, config):
    capacity = math.ceil(
        len(choices) * config.moe_router_topk / config.num_moe_experts * config.moe_expert_capacity_factor
    )
    for expert in range(config.num_moe_experts):
        queue = [choice for choice in choices if expert in choice]
        if config.moe_token_drop_policy == "probs":
            queue.sort(key=lambda choice: -choice[expert].item())
        for choice in queue[capacity:]:
            del choice[expert]


def as_map(choices, config):
    rows = [[float(expert in choice) for expert in range(config.num_moe_experts)] for choice in choices]
    return torch.tensor(rows).view(-1, config.num_moe_experts)


def router_losses(logits, chosen, kept, sequences, config):
    experts, topk, losses = config.num_moe_experts, config.moe_router_topk, {}
    if config.moe_router_score_function == "softmax":
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid() / (logits.sigmoid().sum(-1, keepdim=True) if topk > 1 else 1)
    if config.moe_aux_loss_coeff and config.moe_router_load_balancing_type == "aux_loss":
        losses["load_balancing_loss"] = experts / topk * (scores.mean(0) * chosen.mean(0)).sum()
    if config.moe_aux_loss_coeff and config.moe_router_load_balancing_type == "seq_aux_loss":
        per_sequence = [
            (scores[sequences == n].mean(0) * kept[sequences == n].mean(0)).sum() for n in sequences.unique()
        ]
        losses["load_balancing_loss"] = experts / topk * sum(per_sequence) / len(per_sequence)
    if config.moe_z_loss_coeff:
        losses["z_loss"] = logits.logsumexp(-1).square().mean()
    return losses


def weighted_router_loss(losses, config):
    weights = {"load_balancing_loss": config.moe_aux_loss_coeff, "z_loss": config.moe_z_loss_coeff}
    return sum(weights[name] * loss for name, loss in losses.items())


def moe(x, weights, config, documents=None):
    """[s, b, h] -> the output, the router's losses without coefficients, and the rows that each expert kept.

    `documents` [b, s] have a number for each document of the batch. By default each row is one.
    """
    sequences = torch.arange(x.shape[1]).repeat(len(x)) if documents is None else documents.t().flatten()
    tokens = x.flatten(0, 1)
    logits = linear(tokens, weights, "router")
    choices = [choose(row, weights.get("router.expert_bias", 0), config) for row in logits]
    chosen = as_map(choices, config).to(x.dtype)
    if config.moe_expert_capacity_factor:
        drop_beyond_capacity(choices, config)
    kept, output = as_map(choices, config).to(x.dtype), torch.zeros_like(tokens)
    for expert in range(config.num_moe_experts):
        own = {name: value[expert] for name, value in under("experts.experts.", weights).items()}
        scale = torch.stack([choice.get(expert, torch.zeros(())) for choice in choices] + [torch.zeros(())])[:-1, None]
        output = output + (
            mlp(tokens * scale, own, config) if config.moe_apply_probs_on_input else scale * mlp(tokens, own, config)
        )
    if shared := under("shared_experts.", weights):
        gate = (tokens @ shared["gate_weight"].T).sigmoid() if "gate_weight" in shared else 1
        output = output + gate * mlp(tokens, shared, config)
    losses = router_losses(logits, chosen, kept, sequences, config) if len(tokens) else {}
    return output.view_as(x), losses, kept.sum(0)


def gpt(weights, config, tokens, labels, mask=None, position_ids=None, rotary_percent=1.0):
    """The loss per token [b, s], and for each MoE layer what `moe` gives beside its output."""
    losses, routings = gpt_at_each_depth(weights, config, tokens, labels, mask, position_ids, rotary_percent)
    return losses[0], routings


def shifted(rows, count, documents=None):
    ahead = F.pad(rows, (0, count))[:, count:]
    return ahead if documents is None else ahead * (shifted(documents, count) == documents)


def gpt_at_each_depth(
    weights, config, tokens, labels, mask=None, position_ids=None, rotary_percent=1.0, scaled=None, documents=None
):
    """As `gpt`, with a list of losses: the main one, and then MTP's."""
    table, routings = weights["embedding.word_embeddings.weight"], []
    embedded, widths = table * math.sqrt(config.hidden_size) if config.input_embeds_norm else table, windows(config)
    x = embedded[tokens]
    if (positions := weights.get("embedding.position_embeddings.weight")) is not None:
        x, rotary_percent = x + positions[torch.arange(tokens.shape[1]) if position_ids is None else position_ids], 0

    def through(layer, x):
        def after(name, y):
            return norm(y, layer, name, config) if config.norm_after_sublayers else y

        window = widths.pop(0) if len(widths) > 1 else widths[0] if widths else 0  # MTP repeats the last
        normed = norm(x, layer, "input_layernorm", config)
        attended = attention(normed, under("self_attention.", layer), config, mask, rotary_percent, scaled, window)
        x = x + after("post_attn_norm", attended)
        normed = norm(x, layer, "pre_mlp_layernorm", config)
        if "mlp.router.weight" not in layer:
            return x + after("post_mlp_layernorm", mlp(normed, under("mlp.", layer), config))
        output, *routing = moe(normed, under("mlp.", layer), config, documents)
        routings.append(routing)
        return x + after("post_mlp_layernorm", output)

    x = x.transpose(0, 1)
    for index in range(config.num_layers):
        if layer := under(f"decoder.layers.{index}.", weights):
            x = through(layer, x)
    states = [norm(x, weights, "decoder.final_layernorm", config)]
    for depth in range(config.mtp_num_layers or 0):
        own, upcoming = under(f"mtp.layers.{depth}.", weights), embedded[shifted(tokens, depth + 1, documents).t()]
        both = torch.cat([norm(upcoming, own, "enorm", config), norm(states[-1], own, "hnorm", config)], -1)
        x = through(under("transformer_layer.", own), linear(both, own, "eh_proj"))
        states.append(norm(x, own, "final_layernorm", config))
    logits = [(state @ weights.get("output_layer.weight", table).T).permute(1, 2, 0) for state in states]
    logits = [capped(each, config.output_logit_softcapping) for each in logits]
    return [
        F.cross_entropy(each, shifted(labels, d, documents), reduction="none") for d, each in enumerate(logits)
    ], routings
