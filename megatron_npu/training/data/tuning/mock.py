"""Generated records and pairs of uneven length, for --mock-data."""

import dataclasses

import numpy as np

from megatron_npu.training.data.chats.chat import Example
from megatron_npu.training.data.tuning.rows import Row

_COUNT = 128
_MOST_IN_ROW = 4


@dataclasses.dataclass(frozen=True)
class MockRecords:
    """A record counts upwards from a random id, which a model can learn. A rejected answer counts downwards."""

    seed: int
    split: int
    length: int
    vocabulary: int
    pairs: bool
    packs: bool

    def __len__(self) -> int:
        return _COUNT

    def __getitem__(self, number: int) -> list[Row]:
        random = np.random.RandomState([self.seed, self.split, number])
        count = random.randint(2, _MOST_IN_ROW + 1) if self.packs and not self.pairs else 1
        count = max(min(count, self.length // 2), 1)
        room = max(self.length // count, 2)
        examples = []
        for _ in range(count):
            first, prompt = random.randint(self.vocabulary), random.randint(1, room // 2 + 1)
            for step in (1, -1) if self.pairs else (1,):
                answer = np.arange(1, random.randint(1, room - prompt + 1) + 1)
                ids = (first + np.r_[:prompt, prompt - 1 + step * answer]) % self.vocabulary
                examples.append(Example(ids, np.arange(len(ids)) >= prompt))
        return [Row.of([each]) for each in examples] if self.pairs else [Row.of(examples)]
