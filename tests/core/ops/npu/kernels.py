"""CPU stand-ins for torch_npu's kernels. They compute in fp32, and refuse what the documentation does not allow.

The wheel's Meta rules check hardly any limit. Where a result is not documented, a stand-in gives NaN.
An argument that a stand-in does not implement is missing from its signature, so passing it fails.
"""

import itertools

import torch
import torch.nn.functional as F

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class LimitError(AssertionError):
    """A call that Ascend's kernel is not documented to take."""


def require(holds, what):
    if not holds:
        raise LimitError(f"the kernel needs {what}")


def require_one_float(*tensors, among=FLOATS):
    require(len({x.dtype for x in tensors}) == 1 and tensors[0].dtype in among, f"one dtype among {among}")


def _runs(group_list, rows, group_list_type=0):
    require(isinstance(group_list, torch.Tensor), "a group_list")
    require(group_list.dtype == torch.int64 and group_list.dim() == 1, "a group_list of int64 with one axis")
    require(1 <= len(group_list) <= 1024, "1 to 1024 groups")
    require(group_list_type == 0 or len(group_list) > 1, "more than one count")
    ends = (group_list if group_list_type == 0 else group_list.cumsum(0)).tolist()
    require(ends == sorted(ends) and ends[0] >= 0 and ends[-1] == rows, f"running totals up to {rows}, not {ends}")
    require(rows > 0, "at least one row")
    return [slice(*run) for run in itertools.pairwise([0, *ends])]


def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    require(len(x) == len(weight) == 1 and split_item in (2, 3), "one input, one weight and one output")
    require(group_type in (0, 2), "a group_type")
    (x,), (weight,) = x, weight
    require_one_float(x, weight)
    require(x.dim() == 2 and weight.dim() == (3 if group_type == 0 else 2), "matrices, or a stack of them as weight")
    require(x.shape[1] == weight.shape[-2], "equal inner sizes")
    runs = _runs(group_list, x.shape[group_type // 2], group_list_type)
    if group_type == 0:
        require(x.is_contiguous(), "an x that is not transposed")
        require(weight.is_contiguous() or weight.mT.is_contiguous(), "a weight that is contiguous or transposed")
        require(len(runs) == len(weight), "a group for each matrix")
        require(max(weight.shape[1:]) < 65536, "widths below 65536")
        return [torch.cat([x[run].float() @ own.float() for run, own in zip(runs, weight, strict=True)]).to(x.dtype)]
    require(x.t().is_contiguous() and weight.is_contiguous(), "a transposed x and a contiguous weight")
    require(max(len(x), weight.shape[1]) < 65536, "widths below 65536")
    products = torch.stack([x[:, run].float() @ weight[run].float() for run in runs]).to(x.dtype)
    products[[index for index, run in enumerate(runs) if run.start == run.stop]] = torch.nan
    return [products]


def npu_grouped_matmul_add_(self, x, weight, group_list, *, group_list_type=0):
    require_one_float(x, weight, among=HALVES)
    require(self.dtype == torch.float32, "an fp32 total")
    require(all(tensor.is_contiguous() for tensor in (self, x, weight)), "contiguous tensors")
    require(x.dim() == weight.dim() == 2 and len(x) == len(weight), "x [M, K] untransposed, and a weight [M, N]")
    require(self.shape == (len(group_list), x.shape[1], weight.shape[1]), "a total [E, K, N]")
    require(max(self.shape[1:]) < 65536, "widths below 65536")
    for total, run in zip(self, _runs(group_list, len(x)), strict=True):  # A2 and A3 ignore group_list_type
        total += x[run].float().t() @ weight[run].float()
    return self


def _require_norm(x, gamma):
    require_one_float(x)
    require(2 <= x.dim() <= 8 and x.numel(), "an input of 2 to 8 axes that is not empty")
    require(gamma.dtype in (x.dtype, torch.float32), "a gamma of the input's dtype or fp32")
    require(gamma.shape == x.shape[-1:], "a gamma of the input's width")


def npu_rms_norm(self, gamma, epsilon=1e-6):
    _require_norm(self, gamma)
    rstd = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self.float() * rstd * gamma.float()).to(self.dtype), rstd


def npu_rms_norm_backward(dy, self, gamma, rstd):
    _require_norm(self, gamma)
    require_one_float(dy, self)
    unit, scaled = self.float() * rstd, dy.float() * gamma.float()
    dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx.to(self.dtype).contiguous(), (dy.float() * unit).flatten(0, -2).sum(0)


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require_one_float(x1, x2, gamma)
    require(x1.shape == x2.shape, "two inputs of one shape")
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def _gate_and_up(x, dim):
    require_one_float(x)
    require(x.numel() and x.is_contiguous(), "a contiguous input that is not empty")
    require(x.shape[dim] % 2 == 0, "an even width")
    return x.float().chunk(2, dim)


def npu_swiglu(self, dim=-1):
    gate, up = _gate_and_up(self, dim)
    return (F.silu(gate) * up).to(self.dtype)


def npu_swiglu_backward(grad_output, self, dim=-1):
    gate, up = _gate_and_up(self, dim)
    require_one_float(grad_output, self)
    require(grad_output.shape == gate.shape, "a gradient of the output's shape")
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([grad_output * up * slope, grad_output * F.silu(gate)], dim).to(self.dtype)


def _quarter_turn(x):
    low, high = x.float().chunk(2, -1)
    return torch.cat([-high, low], -1)


def _require_rotary(x, r1, r2):
    require_one_float(x, r1, r2)
    require(x.dim() == 4 and x.numel(), "an input SBND that is not empty")
    require(r1.shape == r2.shape == (len(x), 1, 1, x.shape[3]), "tables [S, 1, 1, D] at the full head width")
    require(x.shape[3] % 2 == 0 and x.shape[3] < 896, "an even head size below 896")
    require(max(x.shape[1:3]) < 1000, "fewer than 1000 sequences and heads")
    require(max(r1.abs().max(), r2.abs().max()) <= 1, "tables in [-1, 1]")


def npu_rotary_mul(self, r1, r2):
    _require_rotary(self, r1, r2)
    return (self.float() * r1 + _quarter_turn(self) * r2).to(self.dtype)


def npu_rotary_mul_backward(grad, self, r1, r2):
    _require_rotary(self, r1, r2)
    grad = grad.float()
    tables = ((grad * x).sum((1, 2), keepdim=True).to(r1.dtype) for x in (self, _quarter_turn(self)))
    return (grad * r1 - _quarter_turn(grad * r2)).to(self.dtype), *tables


def npu_moe_token_permute(tokens, indices):
    require_one_float(tokens)
    require(indices.dtype in (torch.int32, torch.int64), "indices of int32 or int64")
    require(tokens.dim() == indices.dim() == 2 and len(tokens) == len(indices), "tokens [T, H] and indices [T, k]")
    require(0 < indices.numel() < 16777215 and indices.shape[1] <= 512, "1 to 16777214 rows, and k up to 512")
    require(indices.min() >= 0 and indices.max() < 16777215, "indices from 0 to 16777214")
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort().int()


def npu_moe_token_permute_grad(tokens, grad_permuted_tokens, indices, sorted_indices):
    return npu_moe_token_unpermute(grad_permuted_tokens, sorted_indices, tokens.new_ones(indices.shape))


def _copies(rows, sorted_indices, probs):
    """[T, k, H] in fp32."""
    require_one_float(rows)
    require(sorted_indices.dtype == torch.int32 and sorted_indices.dim() == 1, "sorted_indices of int32 with one axis")
    require(rows.dim() == 2 and rows.numel(), "rows [T * k, H], and at least one")
    require(sorted(sorted_indices.tolist()) == list(range(len(rows))), "each row's number once in sorted_indices")
    if probs is not None:
        require_one_float(probs)
        require(probs.dim() == 2 and probs.numel() == len(rows) and probs.shape[1] <= 512, "probs [T, k <= 512]")
    return rows[sorted_indices].float().unflatten(0, (-1, 1) if probs is None else probs.shape)


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    copies = _copies(permuted_tokens, sorted_indices, probs)
    return (copies if probs is None else copies * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def npu_moe_token_unpermute_grad(permuted_tokens, grad_unpermuted_tokens, sorted_indices, probs=None):
    copies, grad = _copies(permuted_tokens, sorted_indices, probs), grad_unpermuted_tokens.float()[:, None]
    by_token = grad if probs is None else grad * probs[..., None]
    grad_rows = by_token.flatten(0, 1)[sorted_indices.argsort()].to(permuted_tokens.dtype)
    return grad_rows, None if probs is None else (grad * copies).sum(-1).to(probs.dtype)


def npu_fused_linear_online_max_sum(input, weight, target, vocab_start_index, vocab_end_index, return_logits=False):
    require_one_float(input, weight, among=HALVES)
    require(input.dim() == weight.dim() == 2 and input.shape[1] < 65535, "matrices, of a hidden size below 65535")
    require(target.dtype in (torch.int32, torch.int64) and target.shape == input.shape[:1], "a target for each row")
    require(0 <= vocab_start_index <= vocab_end_index, "a range of the vocabulary")
    require(not (target == vocab_end_index).any(), "no target at the range's end, on which the documents differ")
    logits = (input.float() @ weight.float().t()).to(input.dtype)
    most, is_outside = logits.float().amax(1), (target < vocab_start_index) | (target > vocab_end_index)
    lower, own = logits.float() - most[:, None], (target - vocab_start_index).masked_fill(is_outside, 0)
    predicted = lower.gather(1, own.long()[:, None])[:, 0].masked_fill(is_outside, 0)
    packed_mask = torch.zeros((len(input) + 7) // 8, dtype=torch.uint8)  # the order of its bits is not documented
    return most, lower.exp().sum(1), predicted, packed_mask, own, logits if return_logits else None


def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max, sum_exp_logits, predicted_logits, *, vocab_parallel_logits=None
):
    require_one_float(logits_max, sum_exp_logits, predicted_logits, among=[torch.float32])
    require(logits_max.shape == sum_exp_logits.shape == predicted_logits.shape, "statistics of one shape")
    require(logits_max.shape == vocab_parallel_logits.shape[:1], "one statistic for each row")
    softmax = (vocab_parallel_logits.float() - logits_max[:, None]).exp() / sum_exp_logits[:, None]
    return sum_exp_logits.log() - predicted_logits, softmax


def fused_adamw_(*lists, grad_scale=None, found_inf=None, **options):
    """Like Ascend's, it silently ignores `grad_scale` and `found_inf`."""
    require_one_float(*itertools.chain(*lists[:5]))
    require(not isinstance(options["lr"], torch.Tensor), "a learning rate that is no tensor")
    require(all(step >= 1 for step in lists[5]), "steps that count from 1")
    torch._fused_adamw_(*lists, **options)


KERNELS = {name: kernel for name, kernel in globals().items() if name.startswith("npu_")}


def _derivative(gradients):
    """For `register_autograd`, from a function of (the first output's gradient, inputs, outputs)."""

    def keep(ctx, inputs, output):
        ctx.inputs, ctx.outputs = inputs, [x.detach() for x in output[1:]] if isinstance(output, tuple) else []

    def backward(ctx, grad, *_):
        found = gradients(grad, *ctx.inputs[:3], *ctx.outputs)
        return (*found, *[None] * len(ctx.inputs))[: len(ctx.needs_input_grad)]

    return keep, backward


def _unpermute_gradients(grad, rows, sorted_indices, probs):
    grad_rows, grad_probs = torch.ops.npu.npu_moe_token_unpermute_grad(rows, grad, sorted_indices, probs)
    return grad_rows, None, grad_probs


DERIVATIVES = {
    "npu_rms_norm": _derivative(lambda dy, x, gamma, _, rstd: torch.ops.npu.npu_rms_norm_backward(dy, x, gamma, rstd)),
    "npu_swiglu": _derivative(lambda *inputs: [torch.ops.npu.npu_swiglu_backward(*inputs)]),
    "npu_rotary_mul": _derivative(lambda *inputs: torch.ops.npu.npu_rotary_mul_backward(*inputs)),
    "npu_moe_token_permute": _derivative(
        lambda dy, x, indices, _, places: [torch.ops.npu.npu_moe_token_permute_grad(x, dy, indices, places)]
    ),
    "npu_moe_token_unpermute": _derivative(_unpermute_gradients),
}
