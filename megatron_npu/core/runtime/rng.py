"""Named random number streams, each of which is deliberately equal or different between ranks."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.errors import ConfigError

MODEL_PARALLEL_STREAM = "model-parallel-rng"
EXPERT_PARALLEL_STREAM = "expert-parallel-rng"
_OWN_NOISE_STREAM = "own-noise-rng"
_SHARED_NOISE_STREAM = "shared-noise-rng"


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


class CudaRNGStatesTracker:
    """States of the device's generator, by name. Despite Megatron's name for it, it serves any device."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self._states: dict[str, Tensor] = {}
        self._seed, self._parameters_seeded = seed, 0

    def is_initialized(self) -> bool:
        return bool(self._states)

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise ConfigError(f"the random stream {name!r} already exists; choose another name")
        self._states[name] = device.seeded_state(seed)

    @contextlib.contextmanager
    def fork(self, name: str = MODEL_PARALLEL_STREAM) -> Iterator[None]:
        """Draw from a stream, and leave the default generator as it was."""
        if name not in self._states:
            raise ConfigError(f"there is no random stream {name!r}; call model_parallel_cuda_manual_seed or add first")
        with device.generator_at(self._states[name]) as generator:
            yield
            self._states[name] = generator.get_state()

    @property
    def base_seed(self) -> int:
        return torch.initial_seed() if self._seed is None else self._seed

    def next_parameter_seed(self) -> int:
        """A new seed at each call, in the same sequence on every rank."""
        if self._seed is None:
            return int(torch.randint(2**62, (), device="cpu"))
        self._parameters_seeded += 1
        return derive_seed(self._seed, self._parameters_seeded)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker(
    use_te_rng_tracker: bool = False, inference_rng_tracker: bool = False, use_cudagraphable_rng: bool = False
) -> CudaRNGStatesTracker:
    """Megatron's arguments choose among its trackers. There is one tracker here, so they are ignored."""
    return _tracker


def get_expert_parallel_rng_tracker_name() -> str:
    return EXPERT_PARALLEL_STREAM


def model_parallel_cuda_manual_seed(
    seed: int, te_rng_tracker: bool = False, inference_rng_tracker: bool = False, use_cudagraphable_rng: bool = False
) -> None:
    """Seed initial weights, the device's default generator and every stream. Give all ranks the same seed."""
    tensor, stage, data = (parallel_state.get_group(axes).rank for axes in ("tp", "pp", "dp-cp"))
    device.default_generator().manual_seed(seed)
    _tracker.reset(seed)
    for name, place in {
        MODEL_PARALLEL_STREAM: (stage, tensor),
        EXPERT_PARALLEL_STREAM: (stage, parallel_state.get_group("etp-ep").rank),
        _SHARED_NOISE_STREAM: (stage, data),
        _OWN_NOISE_STREAM: (stage, data, tensor),
    }.items():
        _tracker.add(name, derive_seed(seed, name, place))


def activation_noise(is_split: bool, when: bool = True) -> contextlib.AbstractContextManager[None]:
    """The stream for dropout and jitter. TP ranks share it, unless `is_split` says that the tensor is sharded."""
    if not (when and _tracker.is_initialized()):
        return contextlib.nullcontext()
    return _tracker.fork(_OWN_NOISE_STREAM if is_split else _SHARED_NOISE_STREAM)
