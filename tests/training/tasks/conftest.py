import functools

import pytest
import torch

from tests.training.engines.fsdp2.commands import word_tokenizer
from tests.training.hugging_face.conftest import saved  # noqa: F401
from tests.training.hugging_face.models import random_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A case's folder with a tokenizer of words; with `is_other`, of slightly other weights. Leave it unchanged."""

    @functools.cache
    def folder_of(case, is_other=False):
        model, folder = random_model(case), tmp_path_factory.mktemp(case)
        for param in model.parameters() if is_other else ():
            param.data.add_(0.03 * torch.randn_like(param))
        model.save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
        return folder

    return folder_of
