import functools

import pytest

from tests.training.hugging_face.models import random_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a case, as transformers saves it. Tests must not change it."""

    @functools.cache
    def folder_of(case):
        random_model(case).save_pretrained(folder := tmp_path_factory.mktemp(case))
        return folder

    return folder_of
