"""An entry script with the habits of those that forks of Megatron-LM keep. The tests port it first."""

import functools

import megatron.core.utils
import mindspeed.megatron_adaptor  # noqa: F401
import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import get_args, get_timers, get_tokenizer, pretrain, utils
from megatron.training.arguments import core_transformer_config_from_args

detector = megatron.core.utils.StragglerDetector()


def make_model(pre_process=True, post_process=True):
    args = get_args()
    assert not args.use_legacy_models and args.yaml_cfg is None
    return GPTModel(
        config=core_transformer_config_from_args(args),
        transformer_layer_spec=get_gpt_layer_with_transformer_engine_spec(args.num_experts, args.moe_grouped_gemm),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        fp16_lm_cross_entropy=args.fp16_lm_cross_entropy,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rope_scaling=args.use_rope_scaling,
    )


def reduce_loss(mask, per_token):
    total, count = (per_token.float() * mask).sum(), mask.sum()
    get_rerun_state_machine().validate_result(result=total, rejection_func=torch.isnan, message="a NaN", fatal=True)
    shown = torch.stack([total, count]).detach()
    torch.distributed.all_reduce(shown, group=mpu.get_data_parallel_group())
    return total, count.to(torch.int), {"lm loss": (shown[0], shown[1])}


def step(iterator, model):
    get_timers()("batch", log_level=2).start()
    with detector(bdata=True):
        batch = utils.get_batch_on_this_cp_rank(utils.get_batch_on_this_tp_rank(iterator))
    get_timers()("batch").stop()
    tokens, labels, mask, attention_mask, positions = batch.values()
    with detector:
        return model(tokens, positions, attention_mask, labels=labels), functools.partial(reduce_loss, mask)


def make_datasets(sizes):
    args = get_args()
    blend, per_split = utils.get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=per_split,
        split=args.split,
        num_dataset_builder_threads=args.num_dataset_builder_threads,
        mmap_bin_files=args.mmap_bin_files,
        tokenizer=get_tokenizer(),
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    return BlendedMegatronDatasetBuilder(
        MockGPTDataset, sizes, lambda: mpu.get_tensor_model_parallel_rank() == 0, config
    ).build()


if __name__ == "__main__":
    make_datasets.is_distributed = True
    pretrain(make_datasets, make_model, ModelType.encoder_or_decoder, step, args_defaults={"seed": 1234})
