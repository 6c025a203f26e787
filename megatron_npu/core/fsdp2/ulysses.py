"""Context parallelism for a transformers model, through its attention interface and hooks on its base model.

The base model sees only this rank's part of the sequence: one contiguous chunk under Ulysses, and a chunk from each end
in a ring. The code around the base model sees the whole sequence, except that logits for a loss stay sharded.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_npu.core.context_parallel.attention import shared_attention
from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.context_parallel.ulysses import in_order, own_positions
from megatron_npu.core.fsdp2.config import CPPlanConfig, PlanError
from megatron_npu.core.fsdp2.kernels import attention_of, set_attention
from megatron_npu.core.fsdp2.masks import document_lengths
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.structure import text_config
from megatron_npu.core.fsdp2.tensors import all_rows, with_scaled_gradient
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.errors import named


def _refusal(what: str) -> PlanError:
    return PlanError(f"context parallelism does not support {what}; set {named('context_parallel_size')} to 1")


class _Split:
    """One batch's sequences, padded at the end so that the ranks have equal shares. Attention gets it as a kwarg."""

    def __init__(
        self, group: Group, method: Method, positions: Tensor, padding: Tensor | None, may_be_packed: bool
    ) -> None:
        self.group, self.method, (self.batch, self.length) = group, method, positions.shape
        self.is_contiguous = method.ring == 1
        chunks = 1 if self.is_contiguous else 2
        self.share = -(-self.length // (chunks * group.size)) * chunks
        self.attention_calls = 0
        self.hidden_keys = None if padding is None or padding.all() else self._padded(~padding.bool())[:, None, None]
        starts = self._padded(F.pad(positions.diff() != 1, (1, 0), value=True))
        self.documents = document_lengths(starts) if may_be_packed else None

    def _padded(self, whole: Tensor, filling: int = 0) -> Tensor:
        missing = self.share * self.group.size - self.length
        padding = whole.new_full((len(whole), missing, *whole.shape[2:]), filling)
        return torch.cat([whole, padding], 1)  # an NPU is slow to pad int64

    def own(self, whole: Tensor, filling: int = 0) -> Tensor:
        """[b, s, ...] -> [b, share, ...]"""
        if self.is_contiguous:
            return self._padded(whole, filling).chunk(self.group.size, 1)[self.group.rank].contiguous()
        return own_positions(self._padded(whole, filling), 1, self.group)

    def whole(self, own: Tensor) -> Tensor:
        """The reverse. Every rank gets the same gradient and keeps its part, so FSDP's mean must become a sum."""
        ranks = self.group.size
        rows = all_rows(with_scaled_gradient(own, ranks).transpose(0, 1), self.share * ranks, self.group)
        return (rows if self.is_contiguous else in_order(rows, ranks))[: self.length].transpose(0, 1).contiguous()


@dataclasses.dataclass
class _Window:
    """Replaces the attention mask, which the model would otherwise build for this rank's positions alone."""

    size: int | None

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse()
        raise AttributeError(name)

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise _refusal("a model that reads or edits its attention mask")

    __getitem__ = __torch_function__ = __add__ = __and__ = __invert__ = _refuse


def _make_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:
        raise _refusal("a model that adds rules of its own to the causal mask")
    return _Window(local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    sequence_split: _Split | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [b, heads, s, d] in, and [b, s, heads, d] out."""
    if (split := sequence_split) is None or not isinstance(attention_mask, _Window):
        raise _refusal(f"{type(module).__name__}, which does not get the model's keyword arguments and mask")
    if others.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise _refusal("attention that is not causal")
    if others.get("position_bias") is not None:
        raise _refusal("attention with a position bias")
    split.attention_calls += 1
    hiding: dict[str, Any] = {
        "window": attention_mask.size,
        "documents": split.documents,
        "mask": split.hidden_keys,
        "sinks": s_aux,
    }
    pattern = Pattern(scaling or query.shape[-1] ** -0.5, cap=others.get("softcap") or None, dropout=dropout, **hiding)
    q, k, v = (x.permute(2, 0, 1, 3) for x in (query, key, value))
    sharing = split.group, split.method, f"layer {getattr(module, 'layer_idx', '')}", split.is_contiguous
    return shared_attention(attention_of(module), q, k, v, pattern, *sharing).transpose(0, 1).contiguous(), None


def _unsupported_parts(model: nn.Module, config: Any) -> Iterator[str]:
    if not hasattr(model, "set_attn_implementation") or config is not model.config:
        yield f"{type(model).__name__}, which is not a transformers model of text alone"
        return
    if not hasattr(config, "num_attention_heads"):
        yield f"{type(model).__name__}, whose config has no num_attention_heads"
    for kind in sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}):
        yield f"layers of type {kind}"
    if getattr(config, "attn_temperature_tuning", None):
        yield "attention with tuned scores"
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d):
            yield f"convolutions along the sequence ({name})"
        if hasattr(module, "create_position_ids_from_input_ids"):
            yield f"positions that do not count from 0 ({name})"
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            yield f"rotary frequencies that depend on the length ({name})"


class Ulysses:
    """The constructor installs context parallelism in the model. With `is_ring`, it uses ring attention."""

    def __init__(self, model: Any, plan: CPPlanConfig, state: ParallelState, is_ring: bool = False) -> None:
        config, tp, self.group, self.plan = text_config(model), state.sizes["tp"], state.group("cp"), plan
        if part := next(_unsupported_parts(model, config), None):
            raise _refusal(part)
        if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
            raise PlanError(
                "this model has capped scores, which its sdpa attention leaves out and context parallelism applies; "
                "build it with attn_implementation='eager', so that every layout computes the same"
            )
        self.method = Method(ring=self.group.size) if is_ring else Method(ulysses=self.group.size)
        ranks = 1 if is_ring else self.group.size * tp
        divisor = named("context_parallel_size") + f" x {named('tensor_parallel_size')}" * (tp > 1)
        for problem in divisibility_problems("num_attention_heads", config.num_attention_heads, divisor, ranks):
            raise PlanError(problem)
        if not set_attention(model, "megatron_npu_ulysses", _attend, _make_mask):
            raise _refusal(f"{type(model).__name__}, which does not use transformers' attention interface")

        self._layers, self._keeps_own_logits = config.num_hidden_layers, False
        self._split: _Split | None = None
        model.base_model.register_forward_pre_hook(self._enter, with_kwargs=True)
        model.base_model.register_forward_hook(self._leave, with_kwargs=True)
        if model is not model.base_model and model.get_output_embeddings() is not None:
            model.register_forward_pre_hook(self._note_labels, with_kwargs=True)
            self._whole_loss, model.loss_function = model.loss_function, self._loss

    def _note_labels(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Logits are the largest activation, so where they serve a loss, each rank has only its own."""
        kept = kwargs.get("logits_to_keep", 0)
        self._keeps_own_logits = kwargs.get("labels") is not None and isinstance(kept, int) and kept == 0

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if len(args) > 1:
            raise _refusal("a base model that is called with several positional arguments")
        kwargs = {**kwargs, **dict(zip(["input_ids"], args, strict=False))}
        if kwargs.get("use_cache") or any(kwargs.get(key) is not None for key in ("cache", "past_key_values")):
            raise _refusal("a KV cache")
        tokens = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
        positions, padding = kwargs.get("position_ids"), kwargs.get("attention_mask")
        if padding is not None and getattr(padding, "shape", None) != tokens.shape[:2]:
            raise _refusal("an attention_mask that is not [batch, sequence]")
        if self.plan.is_pack and (positions is None or padding is not None):
            raise PlanError("cp_plan.is_pack needs position_ids that restart at each document, and no attention_mask")
        may_be_packed = positions is not None and padding is None  # transformers' rule
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        positions = positions.expand(tokens.shape[:2])
        split = self._split = _Split(self.group, self.method, positions, padding, may_be_packed)
        per_token = ("input_ids", "inputs_embeds", "token_type_ids")
        cut = {name: split.own(kwargs[name]) for name in per_token if kwargs.get(name) is not None}
        changed = {"position_ids": split.own(positions), "attention_mask": None, "use_cache": False}
        return (), {**kwargs, **cut, **changed, "sequence_split": split, "return_dict": True}

    def _leave(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        split: _Split = kwargs["sequence_split"]
        if split.attention_calls < self._layers:
            raise _refusal("layers that mix tokens by other means than attention")
        if not self._keeps_own_logits:
            output["last_hidden_state"] = split.whole(output["last_hidden_state"])
        if output.get("hidden_states"):
            output["hidden_states"] = tuple(x if x is None else split.whole(x) for x in output["hidden_states"])
        if output.get("router_logits"):  # so that the model's own balancing loss is that of the whole micro-batch
            by_sequence = torch.stack(output["router_logits"], 1).unflatten(0, (split.batch, split.share))
            output["router_logits"] = split.whole(by_sequence).flatten(0, 1).unbind(1)
        return output

    def at_labels(self, score: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
        """`score` maps this rank's part of the labels, [b, share], to a number for each. Returns those of all ranks."""
        assert self._split is not None
        return self._split.whole(score(self._split.own(labels)))

    def _loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if not self._keeps_own_logits:
            return self._whole_loss(logits, labels, vocab_size, **options)
        assert self._split is not None
        ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
        targets = F.pad(labels[:, 1:], (0, 1), value=ignored) if targets is None else targets.view(labels.shape)
        if options.get("num_items_in_batch") is None:
            options["num_items_in_batch"] = (targets != ignored).sum().clamp(min=1)
        own = options["shift_labels"] = self._split.own(targets, ignored)
        part = self._whole_loss(logits, own, vocab_size, **options)
        total = collectives.all_reduce(part.detach().reshape(1).clone(), self.group, what="the loss").wait()[0]
        return total + self.group.size * (part - part.detach())  # FSDP averages over these ranks too
