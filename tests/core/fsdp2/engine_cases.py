"""Tiny transformers models, and their training by the engine beside plain training in one process."""

import contextlib
import copy
import dataclasses

import torch
import torch.distributed as dist

from megatron_npu.core.fsdp2 import ParallelEngine, ParallelEngineConfig

VOCABULARY = 67  # which no number of ranks divides
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
}
_FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4, "swiglu_limit": 1.0},
}
_SIZES = {
    "fsdp": "fully_shard_parallel_size",
    "tp": "tensor_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_parallel_size",
    "efsdp": "expert_fully_shard_parallel_size",
}


def engine_config(**settings):
    return ParallelEngineConfig(**{_SIZES.get(key, key): value for key, value in settings.items()})


def tiny_model(family, device="cpu", seed=0, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **{**_SHAPE, **_FAMILIES.get(family, {}), **changes})
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # norms start at one and biases at zero, which would hide mistakes
        if parameter.ndim == 1 or not (parameter.is_meta or parameter.any()):
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return model


def micro_batch(kind, seed, length=10):
    random = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (2, length), generator=random)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(2, length, generator=random) < 0.2, -100)}
    places, cut = torch.arange(length), 1 + seed % (length // 2 + 1)
    if kind == "padded":  # on the right, and on the left
        batch["attention_mask"] = torch.stack([places < length - cut, places >= cut]).long()
        batch["labels"] = tokens.masked_fill(batch["attention_mask"] == 0, -100)
    if kind == "packed":
        batch["position_ids"] = torch.stack([places % (cut + 2), torch.where(places < cut, places, places - cut)])
    return batch


def assert_close(actual, expected, what, tolerance=1e-4):
    """Relative to the largest element."""
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    bound = tolerance * float(expected.detach().abs().max()) + 1e-8
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=lambda text: f"{what}: {text}")


@dataclasses.dataclass
class Training:
    steps: int = 1
    micro_batches: int = 1
    kind: str = "plain"
    length: int = 10
    counts_labels: bool = False  # and the last data rank has none
    skips_sync: bool = False
    frozen: tuple[str, ...] = ()
    optimizer: dict = dataclasses.field(default_factory=dict)
    norm_type: float = 2.0
    tolerance: float = 1e-4

    def batches(self, step, ranks):
        """[micro-batch][data rank]"""
        seeds = torch.arange(self.micro_batches * ranks).view(-1, ranks) + 100 * step
        batches = [[micro_batch(self.kind, seed, self.length) for seed in row] for row in seeds.tolist()]
        if self.counts_labels:
            batches[0][-1]["labels"].fill_(-100)
            count = sum((batch["labels"][:, 1:] != -100).sum() for row in batches for batch in row)
            batches = [[{**batch, "num_items_in_batch": count / ranks} for batch in row] for row in batches]
        return batches


def train_both(serial, config, training):
    """Every rank trains the serial model too, and compares losses, gradients, norms and weights. Returns the engine."""
    for name, parameter in serial.named_parameters():
        parameter.requires_grad_(not any(part in name for part in training.frozen))
    model = copy.deepcopy(serial)
    for parameter in model.parameters():  # only the first rank's weights count
        parameter.detach().add_(dist.get_rank())
    engine = ParallelEngine(config, model)
    pairs = {name: (engine.model.get_parameter(name), plain) for name, plain in serial.named_parameters()}
    assert sorted(pairs) == sorted(dict(engine.model.named_parameters()))
    ours = torch.optim.AdamW(engine.parameters(), 1e-2, eps=1e-4, **training.optimizer)
    theirs = torch.optim.AdamW(serial.parameters(), 1e-2, eps=1e-4)
    ranks, tolerance = engine.data_size, training.tolerance
    for step in range(training.steps):
        for index, row in enumerate(training.batches(step, ranks), 1):
            expected = [serial(**batch, use_cache=False).loss for batch in row]
            (sum(expected) / ranks).backward()
            is_unsynced = training.skips_sync and index < training.micro_batches
            with engine.no_sync() if is_unsynced else contextlib.nullcontext():
                loss = engine(**row[engine.data_rank]).loss
                loss.backward()
            assert_close(loss, expected[engine.data_rank], "the loss", tolerance)
        for name, (sharded, plain) in pairs.items():
            assert (sharded.grad is None) == (plain.grad is None), name
            if plain.grad is not None:
                assert_close(sharded.grad, plain.grad, f"the gradient of {name}", tolerance)
        norm = torch.nn.utils.clip_grad_norm_(serial.parameters(), 0.01 * (step + 1), training.norm_type)
        assert norm > 0.01 * (step + 1)
        assert_close(engine.clip_grad_norm_(0.01 * (step + 1), training.norm_type), norm, "the norm", tolerance)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    for name, (sharded, plain) in pairs.items():
        assert_close(sharded, plain, name, tolerance)
    return engine


def compare(family, layout, model=None, **training):
    train_both(tiny_model(family, **(model or {})), engine_config(**layout), Training(**training))
