"""One step of a task on Megatron's engine, on any layout, and its comparison with a transformers model."""

import contextlib
import dataclasses
import io

import torch

from megatron_npu.core import parallel_state
from megatron_npu.training import hugging_face
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.hugging_face.config import ModelConfig
from megatron_npu.training.hugging_face.tensors import links_of
from megatron_npu.training.initialize import initialize_megatron
from tests.launcher import run_on_ranks
from tests.models import GRADIENT_TOLERANCE, assert_close, named_shards
from tests.training.commands import EP, TP
from tests.training.lora.runs import loaded_engine

ONE_STEP = "--train-iters 1 --lr 1e-3 --eval-iters 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 60"
PP, CP = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
PER_TOKEN, VARIABLE = "--calculate-per-token-loss", "--no-pad-to-seq-lengths"
# The ranks and the flags. EP=2 has two data-parallel ranks.
LAYOUTS = {
    "one rank": (1, ""),
    "tp": (2, TP),
    "ep": (2, EP),
    "pp": (2, PP),
    "cp": (2, CP),
    "tp, cp": (4, f"{TP} {CP}"),
    "ep, pp": (4, f"{EP} {PP}"),
}


@dataclasses.dataclass
class Step:
    losses: dict  # as the log has them
    validation: dict
    gradients: dict  # of all that is trained: whole tensors, under their global names
    buffers: dict  # after the step, such as the experts' bias
    load: list | None  # [MoE layers][experts]
    tokens: float


def _step(flags, task, prepare):
    with contextlib.redirect_stdout(io.StringIO()):
        engine = MegatronEngine.for_task(initialize_megatron(argv=f"{ONE_STEP} {flags}".split()), task)
    if engine.args.load:
        hugging_face.load_weights(engine.model, engine.args.load, engine.args)
    if prepare:
        prepare(engine)
    return _measured(engine)


def _step_of_launch(flags):
    return _measured(loaded_engine(flags))


def _measured(engine):
    validation = engine.evaluate("valid") if "valid" in engine.datasets else {}
    totals, tokens = engine.compute_gradients()
    tokens = engine.tokens_of_all_ranks(tokens)
    losses, moe = engine.mean_losses([totals])
    gradients, buffers = [], {}
    for name, tensor, sharding in (shard for chunk in engine.model for shard in named_shards(chunk.module)):
        if tensor.requires_grad:
            boxes = [(box.region, box.view(tensor.main_grad).clone()) for box in sharding.boxes]
            gradients.append((name, sharding.global_shape, boxes))
        elif not isinstance(tensor, torch.nn.Parameter):
            buffers[name] = tensor.clone()
    is_last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    return is_last, Step(losses, validation, gradients, buffers, moe and moe.load.tolist(), tokens)


def _joined(shards):
    """Every element must come from some rank, and its copies must agree."""
    wholes = {}
    for name, shape, boxes in shards:
        whole = wholes.setdefault(name, torch.full(shape, torch.nan))
        for region, values in boxes:
            assert not values.isnan().any(), f"the gradient of {name} has NaN"
            assert_close(values, whole[region].where(~whole[region].isnan(), values), f"a copy of {name}")
            whole[region] = values
    assert not any(whole.isnan().any() for whole in wholes.values())
    return wholes


def step_on(ranks, flags, task, prepare=None):
    """Without the distributed optimizer. `--load` names a Hugging Face folder; `prepare` then gets each rank's engine.

    `task` and `prepare` are pickled, so they must be defined at the top of a module.
    """
    return _step_from(run_on_ranks(ranks, _step, flags, task, prepare))


def launch_step_on(ranks, flags):
    """As `step_on`, with the task, the data and the weights that a whole command line names."""
    return _step_from(run_on_ranks(ranks, _step_of_launch, flags))


def _step_from(results):
    gradients = _joined(shard for _, step in results for shard in step.gradients)
    buffers = {name: value for _, step in results for name, value in step.buffers.items()}
    return dataclasses.replace(next(step for is_last, step in results if is_last), gradients=gradients, buffers=buffers)


def under_our_names(tensors, folder):
    """From the names and shapes that a loaded transformers model of `folder` has. What lacks a part is left out."""
    model, ours = ModelConfig.of_folder(folder), {}
    architecture, family = model.architecture, model.family.with_stacked_experts()
    for key, link in links_of(architecture, family, range(len(architecture.layers))).items():
        if all(name in tensors for name in link.their_shapes):
            whole = ours[key] = torch.empty(link.shape)
            for name, region, view in link.overlaps(whole, (0,) * whole.dim()):
                view.copy_(tensors[name][region])
    return ours


def gradients_of(model, loss):
    """Of a transformers or peft model, under its own names."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values()), materialize_grads=True), strict=True))


def mean_loss(model, records):
    """transformers' loss with `labels` on each record alone, as a mean over all their targets."""
    useful = [record for record in records if record.answer]
    totals = [model(record.ids[None], labels=record.labels[None]).loss * record.answer for record in useful]
    return sum(totals) / max(sum(record.answer for record in useful), 1)


def assert_gradients_equal(actual, expected, tolerance=GRADIENT_TOLERANCE):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], f"the gradient of {name}", tolerance)


def assert_step_equals(step, model, loss, folder):
    """`loss` comes from the transformers `model` of `folder`, with its graph."""
    assert_close(torch.tensor(step.losses["lm loss"]), loss, "the logged loss")
    assert_gradients_equal(step.gradients, under_our_names(gradients_of(model, loss), folder))
