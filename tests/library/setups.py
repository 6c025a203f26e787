"""Layouts, tiny folders and sequences for the tests of the library."""

import torch

from megatron_npu import library
from megatron_npu.core import parallel_state
from megatron_npu.core.runtime.rng import get_cuda_rng_tracker
from tests.models import LAYOUT_FIELDS
from tests.training.hugging_face.families.test_families import CASES as FAMILY_CASES
from tests.training.hugging_face.models import CASES, VOCABULARY, random_model

_NAMES = LAYOUT_FIELDS | {"v": "v_shaped_pipeline"}
ALL_CASES = [*CASES, *FAMILY_CASES]


def use_layout(layout):
    parallel_state.destroy_model_parallel()
    get_cuda_rng_tracker().reset()  # an earlier test may have seeded this rank
    library.initialize(**{_NAMES[name]: size for name, size in layout.items()})


def saved_model(case, folder, dtype=torch.float32):
    model = (random_model(case) if case in CASES else FAMILY_CASES[case].random_model()).to(dtype)
    model.save_pretrained(folder)
    return model


def random_sequences(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def own_share(items):
    """Uneven on purpose: the first data-parallel rank takes all but one item for each other rank."""
    group = parallel_state.get_group("dp")
    return items[group.size - 1 :] if group.rank == 0 else items[group.rank - 1 : group.rank]


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
