"""Ranks tell each other how many rows they have for each expert. This is a layer's only host sync."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.permute import Routing
from megatron_npu.core.runtime import collectives, phases
from megatron_npu.core.transformer.moe.placement import ExpertPlacement
from megatron_npu.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class RowCounts:
    """How many rows this rank sends to each expert, and receives for each of its own experts."""

    sent: np.ndarray  # [owner, expert]
    arriving: np.ndarray  # [shard, source, expert]
    most_tokens: int  # of any rank
    most_slots: int

    @property
    def capacity(self) -> int:
        """The rows of each expert, where experts are padded to a capacity."""
        return int(self.sent.max())


def is_free_to_read(place: torch.device) -> bool:
    return place.type == "cpu"


@functools.lru_cache(maxsize=16)
def _on_device(numbers: tuple[int, ...], place: torch.device) -> Tensor:
    return device.to_device(torch.tensor(numbers, dtype=torch.int32, device="cpu"), place)


class CountExchange:
    """One layer's exchange of counts. It avoids the host sync where experts are padded to their capacity.

    The counts then follow from the number of tokens. Once all ranks have had the same number, their counts are stored
    in `agreed`, and a rank that has that number again uses them without waiting. It still sends its counts, so a rank
    with another number notices before any row is sent: it pads further if it has fewer tokens, and raises an error if
    it has more. On a CPU, reading the counts costs nothing, so they are always read.
    """

    def __init__(self, placement: ExpertPlacement, lengths_vary: bool = True, needs_equal_slots: bool = False) -> None:
        self.placement, self.lengths_vary, self.needs_equal_slots = placement, lengths_vary, needs_equal_slots
        self.agreed: RowCounts | None = None

    def start(self, routing: Routing, name: str) -> "PendingCounts | None":
        """None if this rank has all the experts."""
        return PendingCounts(self, routing, name) if self.placement.everyone.size > 1 else None


class PendingCounts:
    """Counts in flight. `fetch` starts their copy to the host, and work queued after it runs during `wait`."""

    def __init__(self, exchange: CountExchange, routing: Routing, name: str) -> None:
        self._exchange, self._name, (self._tokens, self._slots) = exchange, name, routing.experts.shape
        self._tokens += routing.left_out  # with the padding, so that ranks agree however much of it each has
        self._capacity = routing.capacity if routing.is_padded else None
        self.placement = placement = exchange.placement
        agreed, place = exchange.agreed, routing.counts.device
        sizes = self._tokens, self._capacity
        self._is_as_agreed = agreed is not None and sizes == (agreed.most_tokens, agreed.capacity)
        self._reads = not self._is_as_agreed or is_free_to_read(place)
        owners, shards = placement.owners.size, placement.shards.size
        counts = routing.counts
        if self._capacity is not None:
            counts = _on_device((self._capacity,) * len(counts), place)
        metadata = _on_device((self._tokens, self._slots, routing.is_padded, self._reads), place)
        metadata = metadata.expand(owners, shards, -1)
        self._message = torch.cat([counts.view(owners, 1, -1).expand(-1, shards, -1), metadata], 2).flatten(0, 1)
        one_each, what = [1] * placement.everyone.size, f"the token counts of {name}"
        self._answer = collectives.all_to_all(self._message, one_each, one_each, placement.everyone, what)

    def fetch(self) -> None:
        answer = self._answer.wait()
        if self._reads:
            self._copy = device.HostCopy(torch.stack([self._message, answer]))

    def _fits(self, agreed: RowCounts, sent: np.ndarray) -> bool:
        """Whether this rank can send what the ranks that did not wait expect of it."""
        has_room = self._slots == agreed.most_slots or not self._exchange.needs_equal_slots
        can_fill = np.array_equal(sent, agreed.sent) if self._capacity is None else self._capacity <= agreed.capacity
        return has_room and can_fill and self._tokens <= agreed.most_tokens

    def wait(self) -> RowCounts:
        counts = self._read_counts()
        if phases.is_recording():
            phases.count("expert rows", int(counts.arriving.sum()))
        return counts

    def _read_counts(self) -> RowCounts:
        exchange, agreed, placement = self._exchange, self._exchange.agreed, self.placement
        if agreed is not None and not self._reads:
            return agreed
        values = self._copy.poll() if self._is_as_agreed else self._copy.wait()
        ours, theirs = np.array(values).reshape(2, placement.owners.size, placement.shards.size, -1)
        sent, arriving = ours[:, 0, :-4], theirs[..., :-4].swapaxes(0, 1)
        tokens, slots, is_padded, reads = np.moveaxis(theirs[..., -4:], 2, 0)
        if agreed is not None and not reads.all():
            if not self._fits(agreed, sent):
                raise ConfigError(
                    f"this rank brings {self._tokens} tokens to {self._name} and others {agreed.most_tokens}, or it "
                    "routes differently. --moe-pad-expert-input-to-capacity takes the ranks to be alike, as they were "
                    "so far; if they may differ, set --variable-seq-lengths and --moe-token-dispatcher-type alltoall"
                )
            return agreed
        counts = RowCounts(sent, arriving, int(tokens.max()), int(slots.max()))
        exchange.lengths_vary |= bool(np.ptp(tokens))
        exchange.agreed = counts if is_padded.all() and not exchange.lengths_vary else None
        return counts
