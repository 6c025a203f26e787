"""The equivalence tolerances allow for rounding, and for nothing else."""

from unittest import mock

import pytest

from tests import equivalence
from tests.core.transformer.latent.test_layouts import CASES, DEEPSEEK, FUSED
from tests.equivalence import ADAM, check_training, check_training_in_float64
from tests.launcher import run_on_ranks
from tests.models import MOE, tiny_config

OFF = 1.001
SLOW = {"marks": pytest.mark.slow}


@pytest.mark.parametrize(
    "case", [name if name in ("tp", "pp, untied, sharded") else pytest.param(name, **SLOW) for name in CASES]
)
def test_in_float64_mtp_equals_the_reference_with_the_usual_adam_epsilon(case):
    world, settings, options = CASES[case]
    unfused = {name: value for name, value in settings.items() if name not in FUSED}  # which insists on fp32
    run_on_ranks(world, check_training_in_float64, unfused, **options)


def train_with_a_wrong_last_step(fault):
    """The last step has the most rounding to hide an error in."""
    real = equivalence.get_megatron_optimizer

    def faulty_optimizer(config, model):
        optimizer = real(config, model)
        if fault == "learning rate":
            step = optimizer.step

            def step_then_raise_the_rate():
                outcome = step()
                for group in optimizer.param_groups:
                    group["lr"] = OFF * ADAM["lr"]
                return outcome

            optimizer.step = step_then_raise_the_rate
        else:
            param = next(param for name, param in model[0].named_parameters() if name.endswith(fault))
            param.register_hook(lambda grad: OFF * grad if optimizer.steps else grad)
        return optimizer

    with (
        mock.patch.object(equivalence, "get_megatron_optimizer", faulty_optimizer),
        pytest.raises(AssertionError, match=f"{fault.replace('learning rate', 'weight')} differs by"),
    ):
        check_training(DEEPSEEK, global_micro_batches=1)


@pytest.mark.parametrize("fault", ["router.weight", "q_layernorm.weight", "eh_proj.weight", "learning rate"])
def test_an_error_of_a_thousandth_is_found(fault):
    run_on_ranks(1, train_with_a_wrong_last_step, fault)


def train_with_a_wrong_coefficient(name):
    settings, real = {**MOE, "moe_aux_loss_coeff": 5.0, "moe_z_loss_coeff": 1.0}, equivalence.reference_step
    wrong = tiny_config(**settings | {name: OFF * settings[name]})
    with (
        mock.patch.object(equivalence, "reference_step", lambda weights, _, *rest: real(weights, wrong, *rest)),
        pytest.raises(AssertionError, match="weight differs by"),
    ):
        check_training(settings, steps=1)


@pytest.mark.parametrize("name", ["moe_aux_loss_coeff", "moe_z_loss_coeff"])
def test_a_router_loss_that_is_off_by_a_thousandth_is_found(name):
    run_on_ranks(1, train_with_a_wrong_coefficient, name)
