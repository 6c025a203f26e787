"""Where a layer's experts live."""

import dataclasses

from megatron_npu.core.runtime.collectives import ALONE, Group
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import raise_config_problems


@dataclasses.dataclass(frozen=True)
class ExpertPlacement:
    owners: Group  # the EP ranks: each holds a different range of experts
    shards: Group  # the expert TP ranks: each holds part of the width of the same experts
    everyone: Group  # all owners and shards, numbered owner * shards + shard

    @classmethod
    def of(cls, config: TransformerConfig) -> "ExpertPlacement":
        owners, everyone = config.group("ep"), config.group("etp-ep")
        if config.features.moe_tp_extend_ep:
            return cls(everyone, ALONE, everyone)
        return cls(owners, config.group("etp"), everyone)

    def local_experts(self, num_experts: int) -> range:
        ranks = self.owners.size
        raise_config_problems(divisibility_problems("--num-experts", num_experts, "the expert-parallel size", ranks))
        count = num_experts // ranks
        return range(self.owners.rank * count, (self.owners.rank + 1) * count)
