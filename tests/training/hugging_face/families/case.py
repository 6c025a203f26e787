"""What a family gives to be checked by test_families.py. Each `*_case.py` beside this file has a list `CASES`."""

import copy
import dataclasses
from collections.abc import Callable

import pytest
import torch

from tests.training.hugging_face.models import SIZES, VOCABULARY

END = VOCABULARY - 1


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model_type: str
    config: dict  # what differs from SIZES; a key whose value is `...` is left out
    flags: str = ""  # for every training step, such as those that turn off a loss that transformers lacks
    refused: dict = dataclasses.field(default_factory=dict)  # "tp", "ep", "pp" or "cp": a piece of the refusal
    lora: str = "linear_qkv linear_proj linear_fc1 linear_fc2"
    adjust: Callable = lambda model: None  # changes the random weights in place
    reference: Callable | None = None  # makes a model from the config, where transformers has no class
    described_as: str | None = None  # the family that the flags alone give, if another computes the same
    for_kernels: dict = dataclasses.field(default_factory=dict)  # config that turns off what Ascend cannot fuse
    is_slow: bool = False  # for further cases of a family

    def random_model(self):
        transformers = pytest.importorskip("transformers")
        tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": END}
        config = {key: value for key, value in copy.deepcopy(SIZES | tokens | self.config).items() if value is not ...}
        torch.manual_seed(0)
        if self.reference:
            model = self.reference(config | {"model_type": self.model_type})
        else:
            config = transformers.AutoConfig.for_model(self.model_type, **config)
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        with torch.no_grad():  # fresh norms and biases are all alike, and would hide a mix-up
            for name, param in model.named_parameters():
                param.normal_(float("norm" in name), 0.2)
            for name, buffer in model.named_buffers():
                if name.endswith("_bias"):
                    buffer.uniform_(0, 0.3)
            self.adjust(model)
        return model.eval()
