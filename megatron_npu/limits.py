"""The limits on sizes in flags, config.json and YAML, far above real use. docs/limits.md states them.

They are checked before any loop or allocation that a size decides, so that a typo is refused at once.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_npu.errors import ConfigError, raise_config_problems


class Limit(NamedTuple):
    what: str
    most: int
    names: str = ""
    """A pattern for the names of options, and of keys in config.json and YAML, that it bounds."""


SEQUENCES = Limit("sequences in a batch", 2**24, r"(micro|global|per_device_train)_batch_size")
MICRO_BATCHES = Limit("micro-batches in a step", 2**20, r"gradient_accumulation_steps|micro_batches")
SAMPLES = Limit("samples in a run", 2**40, r"train_samples|rampup_batch_size")
LIMITS = (
    # A count that may stand for "all", or an interval for "never", decides no size and has no limit.
    Limit(
        "layers",
        4096,
        r"(?!recompute_|moe_zero_memory_)(\w+_)?(num|n)_(\w+_)?layers?(_in_\w+|_per_\w+)?|(en|de)coder_layers"
        r"|num_layer_list|noop_layers|num_virtual_stages_per_pipeline_rank|num_blocks",
    ),
    Limit(
        "experts or groups of them",
        2**16,
        r"(moe_)?(num|n)_(\w+_)?experts(_per_tok)?|moe_(router_(topk|num_groups)|overlap_groups)|n_group",
    ),
    Limit("heads", 2**14, r"(\w+_)?(num|n)_(\w+_)?heads?|num_query_groups"),
    Limit("channels in a head or a latent", 2**16, r"kv_channels|(\w+_)?head_(dim|size)|\w+_lora_rank"),
    Limit("channels in the residual stream", 2**18, r"hidden_size|n_embd|d_model"),
    Limit("channels in an MLP", 2**22, r"\w*(ffn_hidden|intermediate)_size|n_inner|ffn_dim"),
    Limit(
        "tokens in a vocabulary",
        2**24,
        r"(padded_)?vocab_size|make_vocab_size_divisible_by|tiktoken_num_special_tokens",
    ),
    Limit("for a factor that multiplies a size", 2**16, r"moe_(expert_capacity_factor|input_jitter_eps)"),
    Limit("labels of a classifier", 2**20, r"num_labels"),
    Limit("tokens in a sequence", 2**26, r"seq_length|cutoff_len|max_new_tokens"),
    Limit("positions", 2**28, r"max_position_embeddings|n_positions"),
    SEQUENCES,
    MICRO_BATCHES,
    Limit("steps", 10**9, r"(train|eval)_iters|max_steps"),
    SAMPLES,
    Limit("epochs", 10**6, r"num_train_epochs"),
    Limit("ranks", 2**20, r"world_size|ranks|devices_per_node|\w+_parallel_size|(fsdp|tp|cp|ep|ep_fsdp)_size"),
    Limit("processes on one machine", 1024, r"(\w+_)?workers|partitions|n_subs"),
    Limit("minutes of waiting", 10**6, r"distributed_timeout_minutes"),
)
# These bound products of sizes.
EXPERTS_IN_ALL_LAYERS = Limit("experts in all layers", 2**20)
TOKENS_IN_MICRO_BATCH = Limit("tokens in a micro-batch", 2**28)
# For the keys of models that we do not know by name.
OTHER_SIZE = Limit("for any other size", 2**28, r"(?!\w*(window|chunk|total|file|data))\w+_(size|dim|rank|kernel)")
MOST_OF_ANY_NUMBER = 2**63 - 1
# Thresholds and times, for which infinity means "never".
MAY_BE_INFINITE = ("clip_grad", "max_grad_norm", "exit_duration_in_mins", "loss_scale_window")
MOST_CONFIG_BYTES = 2**24
MOST_YAML_BYTES = 2**20
MOST_YAML_VALUES = 50_000
MOST_DEPTH = 32


@functools.lru_cache(4096)
def limit_of(name: str, limits: tuple[Limit, ...] = LIMITS) -> Limit | None:
    return next((limit for limit in limits if len(name) < 100 and re.fullmatch(limit.names, name)), None)


def past_limit(limit: Limit | None, value: Any) -> str | None:
    """If a number, or one in a list, is too large: the end of a sentence about it."""
    for number in value if isinstance(value, list | tuple) else [value]:
        if limit and isinstance(number, int | float) and number > limit.most:
            return f"is {_shown(number)}, past the limit of {limit.most:,} {limit.what}; lower it"
        if isinstance(number, int) and abs(number) > MOST_OF_ANY_NUMBER:
            return f"is {_shown(number)}, past the limit of 64 bits; use a smaller number"
    return None


def _shown(number: float) -> str:
    return str(number) if isinstance(number, float) or abs(number) < 10**30 else "a number of over 30 digits"


def product_problems(limit: Limit, factors: dict[str, int]) -> Iterator[str]:
    if math.prod(factors.values()) > limit.most:
        product = " x ".join(f"{name} {value}" for name, value in factors.items())
        yield f"{product} is past the limit of {limit.most:,} {limit.what}; lower one of them"


def memory_bytes() -> int:
    """The most that this process could ever hold."""
    physical, allowed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)
    return physical if allowed[0] == resource.RLIM_INFINITY else min(physical, allowed[0])


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Sizes within their limits may still be too much for the host. A device's own error already says what it lacks."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        asked = re.search(r"DefaultCPUAllocator: .*allocate (\d+) bytes", str(error))
        if not (asked or isinstance(error, MemoryError)):
            raise
        amount = f"another {int(asked[1]) / 2**30:,.1f} GiB" if asked else "what the command needs"
        raise ConfigError(
            f"this machine's memory cannot hold {amount}; check the sizes of the model and the batch, "
            "as `megatron-npu plan` does, or use more machines"
        ) from error


def check_config_file(path: str | Path) -> None:
    """For a config.json that another library is about to read. Its other faults are that library's to report."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        check_config_text(file.read(MOST_CONFIG_BYTES + 1), path)


def check_config_text(text: bytes, source: object) -> None:
    if len(text) > MOST_CONFIG_BYTES:
        raise ConfigError(f"{source} is past the limit of {MOST_CONFIG_BYTES:,} bytes; restore the original")
    try:
        problems = list(itertools.islice(_config_problems("", json.loads(text), 1), 10))
    except RecursionError:
        problems = [f"nesting is past the limit of {MOST_DEPTH} levels; restore the original"]
    except ValueError:
        return
    raise_config_problems(f"{source}: {problem}" for problem in problems)


def _config_problems(name: str, value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, dict | list) and depth > MOST_DEPTH:
        raise RecursionError
    limit = limit_of(name, (*LIMITS, OTHER_SIZE)) if isinstance(value, int | float | list) else None
    if limit and (problem := past_limit(limit, value)):
        yield f"{name} {problem}"
    elif isinstance(value, dict):
        yield from _expert_problems(value)
        for key, child in value.items():
            yield from _config_problems(key, child, depth + 1)
    elif isinstance(value, list):
        for child in value:
            yield from _config_problems("", child, depth + 1)


def _expert_problems(config: dict[str, Any]) -> Iterator[str]:
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        factors = {name: config.get(name, 0) for name in ("num_hidden_layers", key)}
        if all(type(count) is int and not past_limit(limit_of(name), count) for name, count in factors.items()):
            yield from product_problems(EXPERTS_IN_ALL_LAYERS, factors)
