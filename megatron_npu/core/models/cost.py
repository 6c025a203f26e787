"""The cost of a part of the model for one micro-batch on one rank, and the costs of single ops."""

import dataclasses
import math

import numpy as np

from megatron_npu.core.context_parallel.method import method_in_training
from megatron_npu.core.transformer.activation_policy import PartChoices
from megatron_npu.core.transformer.transformer_config import TransformerConfig

# What adds up over a step: arithmetic, the part of it that is recompute, and the bytes that this rank sends in each
# group. "deferred" is the bytes that a backward pass leaves behind if its weight gradients wait.
TOTALS = ("flops", "recomputed", "tp", "cp", "ep", "etp", "deferred")
FP32, INDEX = 4, 8  # bytes


def totals(**amounts: float) -> np.ndarray:
    return np.array([amounts.get(name, 0.0) for name in TOTALS])


@dataclasses.dataclass(frozen=True)
class Cost:
    kept: float = 0  # bytes, from the forward pass until the backward pass
    peak: float = 0  # the most bytes at any moment of either pass, those kept included
    forward: np.ndarray = dataclasses.field(default_factory=totals)
    backward: np.ndarray = dataclasses.field(default_factory=totals)
    leaving: float = 0  # the part of `kept` that goes to the host once the layer is done
    host: float = 0  # bytes that have gone there, and are no longer in `kept`

    @classmethod
    def of(cls, kept: float = 0, working: float = 0, flops: float = 0, **sent: float) -> "Cost":
        """An op whose backward pass does twice the arithmetic, and sends as much."""
        return cls(kept, kept + working, totals(flops=flops, **sent), totals(flops=2 * flops, **sent))

    def __add__(self, later: "Cost") -> "Cost":
        """This op, then `later`. What `later` keeps has been freed by the time this op runs backward."""
        peak = max(self.peak, self.kept + later.peak)
        passes = self.forward + later.forward, self.backward + later.backward
        return Cost(self.kept + later.kept, peak, *passes, self.leaving + later.leaving, self.host + later.host)

    def __mul__(self, times: int) -> "Cost":
        peak = (times - 1) * self.kept + self.peak if times else 0
        passes = times * self.forward, times * self.backward
        return Cost(times * self.kept, peak, *passes, times * self.leaving, times * self.host)

    def plus_backward(self, **amounts: float) -> "Cost":
        return dataclasses.replace(self, backward=self.backward + totals(**amounts))

    def plus_recompute(self, flops: float, **sent: float) -> "Cost":
        return self.plus_backward(flops=flops, recomputed=flops, **sent)

    def recomputed(self, inputs: float, when: bool = True) -> "Cost":
        """Only its `inputs` are kept, and backward starts with another forward pass."""
        again = self.forward + totals(recomputed=self.forward[TOTALS.index("flops")])
        return Cost(inputs, max(self.peak, inputs), self.forward, again + self.backward) if when else self

    def offloaded(self) -> "Cost":
        """A whole layer, after what it offloads has left. That is still in its own peak."""
        return dataclasses.replace(self, kept=self.kept - self.leaving, leaving=0, host=self.host + self.leaving)


def others_share(ranks: int) -> float:
    """The part of a tensor that a rank sends in an all-gather, a reduce-scatter or an all-to-all."""
    return (ranks - 1) / ranks


class OpCosts:
    """The ops that each kind of block adds up to its cost. Sizes are in bytes. Tests compare them with real runs."""

    is_frozen = False  # whether the weights have no gradients, as under LoRA

    def __init__(
        self, config: TransformerConfig, seq_length: int, micro_batch_size: int, has_rope: bool, is_packed: bool
    ) -> None:
        self.config, self.features = config, config.features
        self.seq_length, self.micro_batch_size = seq_length, micro_batch_size
        self.has_rope, self.is_packed = has_rope, is_packed or self.features.fix_sub_seq_length > 0
        self.tp, self.cp = config.tensor_model_parallel_size, config.context_parallel_size
        self.method = method_in_training(config, self.cp)
        self.item, self.hidden = config.params_dtype.itemsize, config.hidden_size
        self.tokens = seq_length * micro_batch_size // self.cp
        self.is_scattered = config.sequence_parallel and self.tp > 1
        self.own_tokens = self.tokens // self.tp if self.is_scattered else self.tokens
        self.column = self.tokens * self.item  # one channel of every token
        self.stream = self.own_tokens * self.hidden * self.item  # what passes from layer to layer
        self.halves = 2 if config.gated_linear_unit else 1
        self.choices = PartChoices.of(config, None)  # of the layer that is being counted

    def keeps(self, part: str) -> bool:
        return part not in self.choices.recomputed

    def part(self, name: str, cost: Cost, inputs: float | None = None) -> Cost:
        """A named part of the layer, as the activation policy treats it. Recomputed, it keeps only its `inputs`."""
        if inputs is not None:
            cost = cost.recomputed(inputs, not self.keeps(name))
        moves = name in self.choices.offloaded and cost.kept >= self.features.offload_min_bytes
        return dataclasses.replace(cost, leaving=cost.kept) if moves else cost

    def normed(self, norm: str) -> float:
        """What the block after a norm keeps of its input."""
        return self.stream * self.keeps(norm)

    def norm(self, rows: float, width: float, kept_input: float | None = None) -> Cost:
        elements = rows * width
        kept = elements * self.item if kept_input is None else kept_input
        if not self.features.fuses_ops and self.config.normalization == "RMSNorm":
            kept = elements * FP32 + (kept if self.item == FP32 else elements * FP32)
        return Cost.of(kept + rows * FP32, elements * (self.item + FP32 * (1 if self.item == FP32 else 3)))

    def matmul(self, tokens: float, inputs: float, outputs: float, kept: float, extra: float = 0) -> Cost:
        in_place = self.config.gradient_accumulation_fusion and self.item == FP32
        working = (tokens * (inputs + outputs) + (0 if in_place else inputs * outputs)) * self.item
        cost = Cost.of(kept, working + extra, 2 * tokens * inputs * outputs)
        return cost.plus_backward(deferred=tokens * (inputs + outputs) * self.item)

    def column_parallel(self, inputs: float, outputs: float, keeps_input: bool = True) -> Cost:
        """`outputs` is this rank's share. Under sequence parallelism the input is gathered again in backward."""
        whole, own = self.column * inputs, self.own_tokens * inputs * self.item
        sent = whole * others_share(self.tp)
        product = self.matmul(self.tokens, inputs, outputs, own * keeps_input, (whole + own) * self.is_scattered)
        if self.is_scattered:
            return (Cost.of(tp=sent) + product).plus_backward(tp=sent)
        return product.plus_backward(tp=2 * sent)

    def summed_over_tp(self) -> Cost:
        sent = self.column * self.hidden * others_share(self.tp)
        return Cost.of(tp=sent) if self.is_scattered else Cost.of(tp=2 * sent).plus_backward(tp=-2 * sent)

    def row_parallel(self, inputs: float, keeps_input: bool = True) -> Cost:
        product = self.matmul(self.tokens, inputs, self.hidden, self.column * inputs * keeps_input)
        return product + self.summed_over_tp()

    def dropout(self) -> Cost:
        return Cost.of(self.stream if self.config.hidden_dropout else 0)

    def core_attention(
        self,
        query: float,
        key: float,
        value: float,
        output: float,
        kept_inputs: float,
        share: float = 1,
        in_blocks: bool = False,
    ) -> Cost:
        """The widths are those of all this rank's heads. `kept_inputs` is what only attention holds alive.

        `share` is the part of the causal triangle that is computed. Windows, sinks and caps are computed `in_blocks`.
        """
        if self.method.ring > 1:
            return self.ring_attention(query, key, value, output, kept_inputs, share=share)
        config, length = self.config, self.seq_length
        heads, inputs = config.num_attention_heads / self.tp, self.column * (query + key + value)
        sent = (inputs + self.column * output) * others_share(self.cp)
        # Ulysses' all-to-all, and cutting out documents, each copy the inputs and the output.
        is_copied = self.cp > 1 or (self.is_packed and self.micro_batch_size > 1)
        kept = (inputs if is_copied else kept_inputs) + self.tokens * heads * FP32
        kept += self.column * output * (self.cp > 1 or self.is_packed)
        is_sdpa = not (self.features.use_flash_attn or in_blocks)
        if self.item < FP32 and is_sdpa:  # torch's own attention may work on fp32 copies
            kept = (inputs + self.column * output) * FP32 / self.item
        working = inputs * (3 if self.cp > 1 else 1) + self.column * output * 2
        working += inputs * FP32 / self.item * in_blocks  # the blocks' gradients are summed in fp32
        if (config.attention_dropout or query != output) and is_sdpa:  # scores are written out
            working += (5 if config.attention_dropout else 3) * self.tokens * heads * length * FP32
        core = Cost.of(kept, working, self.tokens * length * share * (query + output), cp=sent)
        return self.part("core_attn", core, kept_inputs)

    def attention_projection(self, width: float) -> Cost:
        """Its input is the core's output. Unless that has been copied, the core keeps it too, and so may move it."""
        cost = self.part("attn_proj", self.row_parallel(width))
        is_shared = self.cp == 1 and not self.is_packed and self.keeps("core_attn") and self.keeps("mla_up_proj")
        return self.part("core_attn", cost) if is_shared else cost

    def ring_attention(
        self,
        query: float,
        key: float,
        value: float,
        output: float,
        kept_inputs: float,
        latent: float = 0,
        share: float = 1,
    ) -> Cost:
        """A ring, a hybrid or an all-gather. If `latent` gives a width, the latent is sent in place of the keys."""
        config, method, hops = self.config, self.method, self.method.ring - 1
        heads, groups = config.num_attention_heads / self.tp, config.num_query_groups // self.tp
        copies = method.ulysses // math.gcd(max(groups, 1), method.ulysses)  # so that each rank gets whole groups
        queries, outputs, expanded = (self.column * width for width in (query, output, (key + value) * copies))
        message, widening = self.column * latent or expanded, FP32 / self.item  # gradients are summed in fp32
        is_copied = method.ulysses > 1 or (self.is_packed and self.micro_batch_size > 1)
        kept = (queries + message + outputs if is_copied else kept_inputs) + self.tokens * heads * FP32
        in_flight = (method.ring if method.gathers else min(hops, 2)) * message * (1 + widening)
        working = (queries + message + expanded) * widening + queries + expanded + outputs + in_flight
        exchanged = (queries + expanded + outputs) * others_share(method.ulysses)
        expansion = 2 * self.tokens * latent * (key + value) * method.ring
        flops = self.tokens * self.seq_length * share * (query + output) + expansion
        core = Cost.of(kept, working + expanded * bool(latent), flops, cp=exchanged + hops * message)
        core = core.plus_backward(cp=hops * message * widening, flops=expansion)
        return self.part("core_attn", core, kept_inputs)

    def activation(self, rows: float, width: float) -> Cost:
        size = rows * width * self.item
        is_plain_gate = self.halves == 2 and not self.features.fuses_ops
        return Cost.of(size * (self.halves + is_plain_gate), size * (2 * self.halves))

    def mlp(self, width: float, keeps_input: bool = True) -> Cost:
        width /= self.tp
        expand = self.column_parallel(self.hidden, self.halves * width, keeps_input)
        contract = self.row_parallel(width, keeps_input=self.keeps("activation"))
        return expand + self.activation(self.tokens, width) + contract
