"""Linear layers and an embedding whose weights are split over the tensor-parallel ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.compat.tensor_parallel import *  # noqa: F403
from megatron_npu.core.dist_checkpointing.sharded_module import ShardedModule
from megatron_npu.core.model_parallel_config import ModelParallelConfig
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.parameters.adapter import Adapter, factors_in_use
from megatron_npu.core.parameters.initialization import new_parameter
from megatron_npu.core.parameters.sharding import Initializer, describe
from megatron_npu.core.runtime.collectives import ALONE, Group
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.tensor_parallel.fp8 import is_quantized, linear_kernels, require_whole_blocks
from megatron_npu.core.tensor_parallel.linear import linear, scattered_linear
from megatron_npu.core.tensor_parallel.vocabulary import require_within_vocabulary
from megatron_npu.errors import ConfigError, raise_config_problems


def set_tensor_model_parallel_attributes(tensor: Any, is_parallel: bool, dim: int, stride: int) -> None:
    tensor.tensor_model_parallel, tensor.partition_dim, tensor.partition_stride = is_parallel, dim, stride


def _refuse_given(**arguments: bool) -> None:
    raise_config_problems(f"{name} is not supported; leave the default" for name, given in arguments.items() if given)


def _share(size: int, group: Group, stride: int = 1) -> int:
    raise_config_problems(divisibility_problems("a width of", size // stride, "the tensor-parallel size", group.size))
    return size // group.size


def _split_parameter(
    config: ModelParallelConfig, shape: tuple[int, ...], axis: int, stride: int = 1, **facts: Any
) -> Parameter:
    param = new_parameter(config, shape, describe(shape, axis, stride, **facts))
    set_tensor_model_parallel_attributes(param, True, axis, stride)
    return param


def _vocabulary_parameter(config: ModelParallelConfig, size: int, width: int, initializer: Initializer) -> Parameter:
    """The rows are padded so that the vocabulary divides by TP. The sharding record leaves the padding out."""
    shape = (-(-size // config.group("tp").size), width)
    return _split_parameter(config, shape, 0, unpadded_size=size, is_vocabulary=True, initializer=initializer)


def _uses_mc2(config: ModelParallelConfig, group: Group, is_expert: bool, products: DenseProducts) -> bool:
    """Whether a linear layer uses MC2. The MC2 kernels take no 8-bit operands."""
    features = getattr(config, "features", None)  # a bare ModelParallelConfig has none
    is_wanted = features is not None and features.use_ascend_mc2 and not is_quantized(products)
    return is_wanted and config.sequence_parallel and group.size > 1 and not is_expert


def keep_out_of_mc2(module: torch.nn.Module) -> None:
    """Turns MC2 off in `module`. A shared expert needs this, because it runs during the dispatcher's transfers."""
    for layer in module.modules():
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
            layer.uses_mc2 = False


class VocabParallelEmbedding(ShardedModule):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        init_method: Initializer,
        reduce_scatter_embeddings: bool = False,
        config: ModelParallelConfig,
    ) -> None:
        super().__init__()
        self.config, self.group, self.look_up = config, config.group("tp"), config.kernels().embedding
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.reduce_scatter_embeddings = reduce_scatter_embeddings
        self.weight = _vocabulary_parameter(config, num_embeddings, embedding_dim, init_method)
        self.num_embeddings_per_partition = len(self.weight)
        self.vocab_start_index = self.group.rank * len(self.weight)
        self.vocab_end_index = self.vocab_start_index + len(self.weight)

    def forward(self, input_: Tensor) -> Tensor:
        """[b, s] -> [b, s, h], or [s / tp, b, h] with `reduce_scatter_embeddings`."""
        require_within_vocabulary(input_, self.num_embeddings, "token id")
        ids = (input_.t() if self.reduce_scatter_embeddings else input_) - self.vocab_start_index
        own_ids = ids.clamp(0, len(self.weight) - 1)
        vectors = self.look_up(own_ids, self.weight, fused=self.config.gradient_accumulation_fusion)
        if self.group.size > 1:
            vectors = vectors.masked_fill((ids != own_ids).unsqueeze(-1), 0)
        if self.reduce_scatter_embeddings:
            return mappings.reduce_scatter_to_sequence_parallel_region(vectors, self.group)
        return mappings.reduce_from_tensor_model_parallel_region(vectors, self.group)


class ColumnParallelLinear(ShardedModule):
    """Y = X W^T + b, with W [out, in] split along `out`. Expert layers leave all communication to the dispatcher.

    With `is_vocabulary`, `output_size` need not divide: each rank's output is padded to the same width.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Initializer,
        bias: bool = True,
        gather_output: bool = False,
        stride: int = 1,
        skip_bias_add: bool = False,
        skip_weight_param_allocation: bool = False,
        is_expert: bool = False,
        tp_comm_buffer_name: str | None = None,
        disable_grad_reduce: bool = False,
        is_vocabulary: bool = False,
        keep_master_weight_for_test: bool = False,
        embedding_activation_buffer: None = None,
        grad_output_buffer: None = None,
    ) -> None:
        super().__init__()
        _refuse_given(
            keep_master_weight_for_test=keep_master_weight_for_test,
            embedding_activation_buffer=embedding_activation_buffer is not None,
            grad_output_buffer=grad_output_buffer is not None,
        )
        self.config, self.input_size, self.output_size = config, input_size, output_size
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.group, self.products = config.group("etp" if is_expert else "tp"), linear_kernels(config, is_expert).dense
        if is_vocabulary or skip_weight_param_allocation:  # an output layer
            self.products = self.products.plain()
        self.communicates = not (is_expert or disable_grad_reduce)
        self.sequence_parallel = config.sequence_parallel and self.communicates
        self.uses_mc2 = self.communicates and _uses_mc2(config, self.group, is_expert, self.products)
        width = -(-output_size // self.group.size) if is_vocabulary else _share(output_size, self.group, stride)
        self.output_size_per_partition = width
        require_whole_blocks(self.products, "a linear layer's outputs", output_size // stride, self.group)
        self.weight: Parameter | None = None
        if is_vocabulary and not skip_weight_param_allocation:
            self.weight = _vocabulary_parameter(config, output_size, input_size, init_method)
        elif not skip_weight_param_allocation:
            shape = (width, input_size)
            self.weight = _split_parameter(config, shape, 0, stride, is_expert=is_expert, initializer=init_method)
        self.bias = _split_parameter(config, (width,), 0, stride, is_expert=is_expert) if bias else None
        self.lora: Adapter | None = None

    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        weight = self.weight if weight is None else weight
        if weight is None or weight.shape != (self.output_size_per_partition, self.input_size):
            expected = (self.output_size_per_partition, self.input_size)
            raise ConfigError(f"this layer has no weight of its own that fits; pass one of shape {expected}")
        output = linear(
            input_,
            weight,
            self.products,
            fused=self.config.gradient_accumulation_fusion,
            group=self.group if self.communicates else ALONE,
            sequence_parallel=self.sequence_parallel,
            mc2=self.uses_mc2,
            adapter=factors_in_use(self.lora),
        )
        if self.bias is not None and not self.skip_bias_add:
            output = output + self.bias
        if self.gather_output if runtime_gather_output is None else runtime_gather_output:
            output = mappings.gather_from_tensor_model_parallel_region(output, self.group)[..., : self.output_size]
        return output, self.bias if self.skip_bias_add else None


class RowParallelLinear(ShardedModule):
    """Y = X W^T + b, with W [out, in] split along `in`. An expert layer returns its partial sum."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Initializer,
        bias: bool,
        input_is_parallel: bool,
        skip_bias_add: bool,
        stride: int = 1,
        is_expert: bool = False,
        tp_comm_buffer_name: str | None = None,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        _refuse_given(keep_master_weight_for_test=keep_master_weight_for_test)
        self.config, self.input_size, self.output_size = config, input_size, output_size
        self.input_is_parallel, self.skip_bias_add, self.is_expert = input_is_parallel, skip_bias_add, is_expert
        self.group, self.products = config.group("etp" if is_expert else "tp"), linear_kernels(config, is_expert).dense
        self.sequence_parallel = config.sequence_parallel and self.group.size > 1
        self.uses_mc2 = _uses_mc2(config, self.group, is_expert, self.products)
        if self.sequence_parallel and not input_is_parallel:
            raise ConfigError("under sequence parallelism a RowParallelLinear needs input_is_parallel=True")
        self.input_size_per_partition = _share(input_size, self.group, stride)
        require_whole_blocks(self.products, "a linear layer's inputs", input_size // stride, self.group)
        shape = (output_size, self.input_size_per_partition)
        self.weight = _split_parameter(config, shape, 1, stride, is_expert=is_expert, initializer=init_method)
        record = describe((output_size,), is_expert=is_expert, has_partial_grad=self.sequence_parallel)
        self.bias = new_parameter(config, (output_size,), record) if bias else None
        self.lora: Adapter | None = None

    def _summed_product(self, x: Tensor) -> Tensor:
        fused, adapter = self.config.gradient_accumulation_fusion, factors_in_use(self.lora)
        if self.uses_mc2:
            return scattered_linear(x, self.weight, self.products, self.group, fused=fused, adapter=adapter)
        partial = linear(x, self.weight, self.products, fused=fused, adapter=adapter)
        if self.is_expert:
            return partial
        if self.sequence_parallel:
            return mappings.reduce_scatter_to_sequence_parallel_region(partial, self.group)
        return mappings.reduce_from_tensor_model_parallel_region(partial, self.group)

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.input_is_parallel:
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_, self.group)
        output = self._summed_product(input_)
        if self.bias is not None and not self.skip_bias_add:
            output = output + self.bias
        return output, self.bias if self.skip_bias_add else None
