"""Fine-tune a model with --stage sft or dpo. Copy this file to change the model, the loss or the data."""

if __name__ == "__main__":
    from megatron_npu.installation import exit_unless_torch_imports

    exit_unless_torch_imports()  # names the cause where torch_npu is installed and CANN is not

from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.training import gpt, posttrain
from megatron_npu.training.tasks.task import Task


def model_provider(pre_process: bool = True, post_process: bool = True) -> GPTModel:
    """One pipeline stage of the model. Pass a `layer_spec` to swap in layers of your own."""
    return gpt.model_provider(pre_process, post_process, layer_spec=None)


def task_provider() -> Task:
    """The data and the loss. Return a subclass of `RecordTask` or `DpoTask` to change either."""
    return gpt.task_provider()


if __name__ == "__main__":
    posttrain(task_provider, model_provider)
