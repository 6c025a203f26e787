from typing import Any

import torch


class IdentityOp(torch.nn.Module):
    """Fills a slot of a spec that a model does not use."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x
