"""Flags of Megatron and MindSpeed that would change a result in a way that we lack.

A row is the nearest thing that we have, then its flags. `=` marks a flag that takes values; those after it, with `|`
between them, change nothing and pass.
"""

REFUSED: dict[str, str] = {
    "--bf16; `megatron-npu fsdp2` has MXFP8": """
        --fp8-format= --fp8-recipe= --fp8-margin= --fp8-interval= --fp8-amax-history-len= --fp8-amax-compute-algo=
        --fp8-param-gather --no-fp8-wgrad""",
    "--train-iters": "--train-samples=",
    "--lr-decay-iters": "--lr-decay-samples=",
    "--lr-warmup-iters": "--lr-warmup-samples=0",
    "--lr-wsd-decay-iters": "--lr-wsd-decay-samples=",
    "a fixed --global-batch-size": "--rampup-batch-size= --decrease-batch-size-if-needed",
    "one --lr and --min-lr for all weights": "--decoupled-lr= --decoupled-min-lr=",
    "--o2-optimizer with --o2-gradient": """
        --use-precision-aware-optimizer --main-grads-dtype=fp32 --main-params-dtype=fp32 --exp-avg-dtype=fp32
        --exp-avg-sq-dtype=fp32""",
    "--swap-optimizer": "--optimizer-cpu-offload",
    "--use-distributed-optimizer, or `megatron-npu fsdp2`": "--use-torch-fsdp2 --use-custom-fsdp --use-megatron-fsdp",
    "the model's own flags, which loading checks against the checkpoint": "--use-checkpoint-args",
    "--load with --finetune": "--pretrained-checkpoint=",
    "a strict load, which refuses a missing or spare weight": "--dist-ckpt-strictness=raise_all|assume_ok_unexpected",
    "--train-iters 0, which only evaluates": "--skip-train",
    "the seeded order that every run has": "--dataloader-type=single --no-data-sharding",
    "--reset-attention-mask, which uses the documents' real lengths": "--fix-sub-seq-length=-1|0",
    "plain text through --handler-name GeneralPretrainHandler": "--is-instruction-dataset --prompt-type= --neat-pack",
    "the tokenizer that transformers loads by default": "--tokenizer-not-use-fast",
    "--num-layer-list or --noop-layers": """
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
        --pipeline-model-parallel-layout= --pipeline-num-transformer-layers=""",
    "--add-qkv-bias, or every bias by dropping --disable-bias-linear": "--add-dense-bias",
    "an output layer with no bias and no cap": "--add-output-layer-bias --output-logit-softcapping=0",
    "--normalization RMSNorm or LayerNorm, before each sublayer, with a plain weight in the model's precision": """
        --add-rmsnorm-offset --apply-layernorm-1p --post-norm --apply-residual-connection-post-layernorm
        --init-norm-weight-in-fp32 --rmsnorm-weight-in-fp32 --fp32-residual-connection""",
    "--init-method-std, with unscaled embeddings": "--input-embeds-norm --init-method-xavier-uniform",
    "--swiglu, or GELU without it": "--gelu-tanh --squared-relu --geglu --openai-gelu --quick-geglu",
    "full causal attention, scaled by the root of --kv-channels": """
        --interleave-sliding-window=0 --sliding-window= --window-size= --query-pre-attn-scalar=
        --apply-query-key-layer-scaling""",
    "--multi-latent-attention, over all keys": """
        --enable-dsa-indexer --index-n-heads= --index-topk= --index-topk-freq= --index-skip-topk-offset=
        --index-share-for-mtp-iteration --indexer-loss-coeff= --no-use-sparse-c8-indexer --apply-rope-no-in-complex""",
    "softmax attention in every layer": """
        --full-attention-interval=0|1 --linear-key-head-dim=0 --linear-value-head-dim=0 --linear-num-key-heads=0
        --linear-num-value-heads=0 --mamba-d-conv= --mamba-expand=""",
    "--position-embedding-type rope, which pairs channel j with j + d/2": "--use-glm-rope --rotary-interleaved",
    "--num-experts alone": "--num-zero-experts=0 --moe-use-upcycling",
    "--fix-router": "--moe-router-force-load-balancing",
    "--moe-tp-extend-ep": "--moe-extended-tp",
    "--moe-token-dispatcher-type alltoall": "--moe-enable-deepep",
}

REFUSED_BY_PREPROCESS: dict[str, str] = {
    "a list of sentences as the record's text, each of which becomes a sequence": "--split-sentences",
    "plain text through --handler-name GeneralPretrainHandler": """
        --prompt-type= --prompt-type-path= --map-keys= --pack --neat-pack --enable-thinking= --interleave-probs=
        --mix-strategy= --dataset-additional-keys=""",
    "the files themselves as --input": "--hf-datasets-params=",
    "the one format, mmap": "--dataset-impl=mmap",
    "the tokenizer as it is stored": "--tokenizer-not-use-fast --vocab-extra-ids=0",
}
