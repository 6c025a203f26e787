"""Flags of Megatron and MindSpeed that cannot change a result and do nothing here. Start-up lists those given.

A row is the reason, then its flags. `=` marks a flag that takes values.
"""

IGNORED: dict[str, str] = {
    "TP collectives are not cut into pieces; --use-ascend-mc2 fuses them with their matmuls": """
        --use-ascend-coc --coc-fused-kernel --coc-mode= --coc-parallel-num= --tp-comm-overlap --tp-comm-overlap-cfg=
        --no-async-tensor-model-parallel-allreduce --no-tp-comm-overlap-ag --no-tp-comm-overlap-rs
        --tp-comm-overlap-rs-dgrad --no-tp-comm-bulk-dgrad --no-tp-comm-bulk-wgrad --no-tp-comm-split-ag
        --no-tp-comm-split-rs --disable-tp-comm-overlap-ag --disable-tp-comm-overlap-rs --disable-tp-comm-bulk-dgrad
        --disable-tp-comm-bulk-wgrad --disable-tp-comm-split-ag --disable-tp-comm-split-rs
        --tp-comm-bootstrap-backend=""",
    "TP has one axis": "--tp-2d --tp-x= --tp-y=",
    "--recompute-granularity and --swap-attention save the memory of activations": """
        --distribute-saved-activations --moe-unperm2-mem-optim --moe-unperm2-mem-optim-swap --moe-zerc""",
    "Ulysses repeats key and value heads only where it must": "--kv-head-repeat-before-uly-alltoall",
    "Attention chooses its kernel and that kernel's axis order": """
        --shape-order= --attention-backend= --use-fusion-attn-v2""",
    "Queries, keys and values come from one matrix": "--no-enable-linear-qkv",
    "DeltaNet runs by chunks in torch's own ops, and its heads set its width": "--use-triton-gdn --mamba-expand=",
    "The op has one form": """
        --cross-entropy-loss-fusion --cross-entropy-fusion-impl= --no-persist-layer-norm --moe-router-fusion
        --use-fused-moe-router""",
    "Each rank reads its own micro-batches, unpadded, from mapped files": """
        --enable-share-memory --tokenizer-padding-side= --no-mmap-bin-files --data-impl= --num-dataset-builder-threads=
        --no-scatter-gather-tensors-in-pipeline""",
    "Pipeline transfers always overlap, and gathers are not aligned across stages": """
        --no-overlap-p2p-communication --overlap-p2p-communication-warmup-flush --use-ring-exchange-p2p
        --no-align-grad-reduce --no-align-param-gather --overlap-param-gather-with-optimizer-step
        --ddp-average-in-collective --ddp-pad-buckets-for-high-nccl-busbw --defer-embedding-wgrad-compute
        --wgrad-deferral-limit=""",
    "Process groups keep the backend's own settings": """
        --hccl-op-mode= --nccl-communicator-config-path= --disable-gloo-process-groups""",
    "Cached device memory is kept, and no garbage is collected around an evaluation": """
        --empty-unused-memory-level= --no-manual-gc-eval""",
    "A checkpoint's format is detected, and all replicas share its writing": """
        --auto-detect-ckpt-format --use-dist-ckpt --dist-ckpt-format= --ckpt-fully-parallel-save
        --no-ckpt-fully-parallel-save --ckpt-fully-parallel-load --ckpt-assume-constant-structure
        --use-persistent-ckpt-worker""",
    "The metrics file and TensorBoard get every logged figure, at --log-interval": """
        --log-progress --logging-level= --tensorboard-log-interval= --tensorboard-queue-size=
        --log-batch-size-to-tensorboard --no-log-loss-scale-to-tensorboard --log-learning-rate-to-tensorboard
        --no-log-learnig-rate-to-tensorboard --log-max-attention-logit --log-energy --log-memory-interval=""",
    "Phases are timed without barriers, and --log-straggler judges all ranks at every log line": """
        --no-barrier-with-level-1-timing --disable-straggler-on-startup --straggler-ctrlr-port=
        --straggler-minmax-count=""",
    "The fast tokenizer is used, which gives the same ids": "--tokenizer-not-use-fast",
    "Weights & Biases is the one logging service": """
        --no-one-logger --one-logger-project= --one-logger-run-name= --one-logger-async --app-tag-run-name=
        --app-tag-run-version= --use-swanlab --swanlab-project= --swanlab-exp-name= --swanlab-save-dir=""",
}

IGNORED_BY_PREPROCESS: dict[str, str] = {
    "Only --split-sentences reads these; a text always keeps its newlines": "--keep-newlines --lang=",
    "Every input is streamed, and nothing is cached": "--streaming --cache-dir=",
    "A document is stored whole and unpadded": """
        --make-vocab-size-divisible-by= --pad-vocab-size-to= --tokenizer-padding-side=""",
    "The fast tokenizer is used, which gives the same ids": "--tokenizer-not-use-fast",
    "--workers is used as given": "--find-optimal-num-workers --workers-to-check= --max-documents=",
}
