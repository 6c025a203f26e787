"""The memory that a suggested layout must leave free."""

import copy
import dataclasses
from typing import Any

from megatron_npu.core.transformer.shortcut_options import router_width


@dataclasses.dataclass(frozen=True)
class Headroom:
    memory: int  # bytes of a device
    percent: float  # of it, for what the plan does not count: transfers in flight, workspaces and fragments
    routing_imbalance: float  # the tokens that the busiest rank's experts get, over an equal share

    @property
    def reserved(self) -> int:
        return round(self.memory * self.percent / 100)

    @property
    def usable(self) -> int:
        return self.memory - self.reserved

    def busiest_rank_config(self, config: Any) -> Any | None:
        """A config that costs what the busiest rank does in all layers at once, or None if no rank can be busier."""
        if not config.num_moe_experts or config.moe_pad_expert_input_to_capacity:
            return None
        owners = config.expert_model_parallel_size
        if config.features.moe_tp_extend_ep:
            owners *= config.expert_tensor_parallel_size or 1
        # A rank gets at most all the rows, and each of its experts each token once or as many as its capacity.
        most = min(owners, router_width(config) / config.moe_router_topk, config.moe_expert_capacity_factor or owners)
        if (load := min(self.routing_imbalance, most)) <= 1:
            return None
        # Experts that are padded to a capacity hold that many times their share of rows.
        busiest = copy.copy(config)
        vars(busiest).update(moe_expert_capacity_factor=load, moe_pad_expert_input_to_capacity=True)
        return busiest
