"""Sparse attention and the indexer's loss from their formulas, with expanded keys, square masks and autograd."""

import math
from unittest import mock

import torch
import torch.nn.functional as F

from tests import reference
from tests.reference import linear, norm


class SparsePass:
    """Stands in for the plain model's attention during one pass. `is_real` [b, s] is False on padding."""

    def __init__(self, is_real):
        self.is_real, self.losses, self.layers, self.ties = is_real, [], 0, 0

    def run(self, *arguments, **options):
        with mock.patch.object(reference, "attention", self.attention):
            return reference.gpt_at_each_depth(*arguments, **options)

    def _chooses(self, config):
        self.layers += 1
        if (depth := self.layers - (config.num_layers - len(config.features.noop_layers or ()))) > 0:
            return depth == 1 or not config.index_share_for_mtp_iteration
        if config.index_topk_pattern:
            return config.index_topk_pattern[self.layers - 1] == "F"
        return max(self.layers - config.index_skip_topk_offset, 0) % config.index_topk_freq == 0

    def _index_scores(self, x, weights, config):
        """[b, queries, keys]"""
        latent = norm(linear(x, weights, "linear_q_down_proj"), weights, "q_layernorm", config).detach()
        x, own, heads, width = (
            x.detach(),
            reference.under("indexer.", weights),
            config.index_n_heads,
            config.index_head_dim,
        )
        query = linear(latent, own, "wq_b").unflatten(-1, (heads, width))
        key = F.layer_norm(linear(x, own, "wk"), (width,), own["k_norm.weight"], own["k_norm.bias"], 1e-6)[:, :, None]
        reach = config.rotary_scaling_factor, config.max_position_embeddings, config.beta_fast, config.beta_slow
        rotary = config.qk_pos_emb_head_dim
        scaled = reference.yarn(rotary, config.rotary_base, *reach, config.mscale, config.mscale_all_dim)
        options = {"scaled": scaled, "neighbours": config.apply_rope_no_in_complex}
        query, key = (
            torch.cat([reference.rope(y[..., :rotary], **options), y[..., rotary:]], -1) for y in (query, key)
        )
        products = torch.einsum("tbjd,sbd->btjs", query, key[:, :, 0]).relu()
        return torch.einsum("tbj,btjs->bts", linear(x, own, "weights_proj"), products) / math.sqrt(heads * width)

    def attention(self, x, weights, config, mask, *_):
        scores = None
        if self._chooses(config):
            hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1) if mask is None else mask[:, 0]
            scores = self._index_scores(x, weights, config).masked_fill(hidden, -torch.inf)
            values, order = scores.sort(descending=True, stable=True)
            self.hidden = hidden | (order.argsort() >= config.index_topk)
            self.ties += int((values[..., config.index_topk - 1 : config.index_topk + 1] == 0).all(-1).sum())

        def attend(query, key, value, scale, _):
            logits = torch.einsum("tbnd,sbnd->bnts", query, key) * scale
            probabilities = logits.masked_fill(self.hidden[:, None], -torch.inf).softmax(-1)
            if scores is not None:
                target = F.normalize(probabilities.detach().sum(1), p=1, dim=-1)
                logs = scores.masked_fill(self.hidden, -torch.inf).log_softmax(-1).masked_fill(self.hidden, 0)
                self.losses.append((torch.xlogy(target, target) - target * logs).sum(-1)[self.is_real].mean())
            return torch.einsum("bnts,sbnd->tbnd", probabilities, value).flatten(2)

        with mock.patch.object(reference, "attend", attend):
            return reference.latent_attention(x, weights, config, mask)
