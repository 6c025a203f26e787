import functools

import pytest
import torch

from tests.training.engines.fsdp2.commands import FAMILIES, word_tokenizer, write_model, write_records
from tests.training.hugging_face.conftest import saved  # noqa: F401
from tests.training.hugging_face.models import CASES, random_model, reopened
from tests.training.lora.runs import random_peft_model


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """For `fsdp2`: a case's folder, peft's adapters on all its linears and experts, some records, and peft's model."""

    @functools.cache
    def files_of(case):
        base, adapter, data = (root := tmp_path_factory.mktemp(case)) / "base", root / "adapter", root / "data.jsonl"
        if case in FAMILIES.keys() - CASES.keys():
            write_model(base, case)
        else:
            random_model(case).save_pretrained(base), word_tokenizer().save_pretrained(base)
        write_records(data)
        model = reopened(base)
        linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
        stacks = [name for name, stack in model.named_parameters() if stack.ndim == 3]
        model = random_peft_model(base, r=3, lora_alpha=5, target_modules=linears, target_parameters=stacks or None)
        model.save_pretrained(adapter)
        return base, adapter, data, model

    return files_of
