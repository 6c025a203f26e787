"""Flags of Megatron and MindSpeed that would change a result in a way that we lack.

A row is the nearest thing that we have, then its flags. `=` marks a flag that takes values; those after it, with `|`
between them, change nothing and pass.
"""

REFUSED: dict[str, str] = {
    "--bf16, or --fp8-format with --fp8-recipe mxfp8": """
        --fp8-margin=0 --fp8-interval=1 --fp8-amax-history-len= --fp8-amax-compute-algo= --fp8-param-gather --fp8-e4m3
        --fp8-hybrid --fp8-quantizer-factory= --reuse-grad-buf-for-mxfp8-param-ag --fp4-format=
        --fp4-recipe= --fp4-param-gather --qat-scheme= --fp16-lm-cross-entropy --disable-bf16-reduced-precision-matmul
        --te-precision-config-file= --kitchen-config-file= --kitchen-recipe-number=""",
    "--lr-warmup-iters": "--warmup=",
    "a --global-batch-size that the ranks divide": "--decrease-batch-size-if-needed --batch-size=",
    "one --lr and --min-lr for all weights": "--decoupled-lr= --decoupled-min-lr=",
    "--o2-optimizer with --o2-gradient": """
        --use-precision-aware-optimizer --main-grads-dtype=fp32 --main-params-dtype=fp32 --exp-avg-dtype=fp32
        --exp-avg-sq-dtype=fp32""",
    "--swap-optimizer": """
        --optimizer-cpu-offload --optimizer-offload-fraction= --use-torch-optimizer-for-cpu-offload
        --overlap-cpu-optimizer-d2h-h2d --no-pin-cpu-grads --no-pin-cpu-params --virtual-optimizer=""",
    "--use-distributed-optimizer, or `megatron-npu fsdp2`": """
        --use-torch-fsdp2 --use-custom-fsdp --use-megatron-fsdp --torch-fsdp2-no-reshard-after-forward
        --data-parallel-sharding-strategy=no_shard --init-model-with-meta-device --no-gradient-reduce-div-fusion
        --suggested-communication-unit-size= --keep-fp8-transpose-cache-when-using-custom-fsdp --fsdp-double-buffer
        --fsdp2-config-path= --enable-zero3 --layerzero --layerzero-config= --num-distributed-optimizer-instances=1
        --outer-dp-sharding-strategy= --ddp-num-buckets=""",
    "the model's own flags, which loading checks against the checkpoint": """
        --use-checkpoint-args --use-mp-args-from-checkpoint-args --no-use-tokenizer-model-from-checkpoint-args""",
    "--load with --finetune": "--pretrained-checkpoint=",
    "a strict load, which refuses a missing or spare weight": """
        --dist-ckpt-strictness=raise_all|assume_ok_unexpected --load-checkpoint-loosely""",
    "the seeded order that every run has": "--no-data-sharding",
    "--stage sft, with --prompt-type as a name or a .jinja file": """
        --sft --sft-tokenizer-prompt-format= --prompt-type-path= --dataset-additional-keys=""",
    "--seq-length, to which long records are cut": "--no-cut-token",
    "a new seeded order of the records in each epoch, which every run has": "--full-shuffle-instruction-dataset",
    "--lora-target-modules, with plain adapters on a base in the model's precision": """
        --lora-modules-to-save= --lora-register-forward-hook= --qlora --qlora-save-dequantize
        --lu-lora-final-layer-index= --lu-lora-lr= --lu-lora-lr-ratio=""",
    "--pref-ftx": "--dpo-ftx=",
    "--ref-model with the folder of that iteration": "--refer-model-iter=",
    "--stage dpo, with --dpo-loss-type sigmoid, hinge or ipo": """
        --simpo-beta= --simpo-loss-type= --simpo-label-smoothing= --gamma-beta-ratio=""",
    "the tokenizer that transformers loads by default": """
        --tokenizer-kwargs= --vocab-extra-ids=0 --tokenizer-metadata= --legacy-tokenizer
        --tokenizer-hf-use-fast --tokenizer-hf-include-special-tokens --tokenizer-sentencepiece-legacy
        --add-eos-token=""",
    "--num-layer-list or --noop-layers": """
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
        --pipeline-model-parallel-layout= --pipeline-num-transformer-layers= --standalone-embedding-stage
        --pipeline-model-parallel-split-rank= --encoder-pipeline-model-parallel-size=0
        --encoder-tensor-model-parallel-size=0 --automated-pipeline --automated-pipeline-perf""",
    "--add-qkv-bias, or every bias by dropping --disable-bias-linear": "--add-dense-bias --skip-bias-add",
    "an output layer with no bias": "--add-output-layer-bias",
    "--normalization RMSNorm or LayerNorm, before each sublayer, with a weight in the model's precision": """
        --apply-residual-connection-post-layernorm
        --fp32-residual-connection --embed-layernorm
        --qk-l2-norm --scale-depth= --enable-mhc --hc-mult= --use-fused-mhc --use-triton-mhc""",
    "--init-method-std, and --input-embeds-norm": """
        --init-method-xavier-uniform --embedding-init-method-std= --embedding-multiplier-scale=1
        --output-multiplier-scale=1 --scale-emb= --dim-model-base=""",
    "--swiglu, --geglu, --gelu-tanh, --quick-geglu, --squared-relu, or GELU without them": """
        --openai-gelu --onnx-safe= --fc-type= --use-fused-weighted-squared-relu --use-te-activation-func""",
    "causal attention, with --sliding-window, --query-pre-attn-scalar and --attn-logit-softcapping": """
        --apply-query-key-layer-scaling --no-query-key-layer-scaling --sliding-window-size= --qk-clip --qk-clip-alpha=
        --qk-clip-threshold= --sparse-mode=0|2 --pre-tockens= --next-tockens=0 --share-kvstates --cla-share-factor=1""",
    "--multi-latent-attention, over all keys or with --enable-dsa-indexer": """
        --kv-compress --compress-ratios= --compress-rope-theta= --o-groups= --o-lora-rank=
        --max-batch-size= --multi-head-latent-attention --qk-nope-head-dim= --qk-rope-head-dim= --cache-mla-latents
        --mla-zero-memory --padded-base-length=""",
    "--enable-dsa-indexer, with --index-topk, --index-n-heads, --index-head-dim and --indexer-loss-coeff": """
        --dsa-indexer-topk= --dsa-indexer-n-heads= --dsa-indexer-head-dim= --dsa-indexer-loss-coeff=
        --dsa-indexer-use-sparse-loss""",
    "softmax attention, or gated DeltaNet with --full-attention-interval; `megatron-npu fsdp2` trains Mamba": """
        --mamba-d-ssm= --mamba-d-state= --mamba-headdim= --mamba-ngroups= --mamba-state-dim= --mamba-head-dim=
        --mamba-num-groups= --mamba-num-heads= --is-hybrid-model --hybrid-attention-ratio= --hybrid-mlp-ratio=
        --hybrid-override-pattern=""",
    "--position-embedding-type rope": """
        --no-rope-freq= --mrope-section= --square-alibi-mask --fill-neg-inf
        --alibi-fusion-attn-type= --alibi-diagonal-opposite --relative-attention-num-buckets=
        --relative-attention-max-distance=""",
    "--rope-scaling-type, and the flags of each type": """
        --rope-factor= --original-seq-len= --rope-scaling-beta-fast= --rope-scaling-beta-slow= --dynamic-factor=""",
    "--attention-mask-type": "--cp-attention-mask-type=causal|general",
    "--num-experts alone": """
        --moe-use-upcycling --moe-upcycling-granularity= --n-hash-layers=0 --moe-latent-size=
        --moe-model-type=megatron_moe --expert-interval=1 --enable-expert-placement --expert-placement-freq=""",
    "--fix-router": "--moe-router-force-load-balancing",
    "--moe-tp-extend-ep": "--moe-extended-tp",
    "--moe-token-dispatcher-type alltoall": """
        --moe-enable-deepep --moe-deepep-num-sms= --moe-flex-dispatcher-backend= --moe-hybridep-num-sms=
        --moe-alltoall-mc2 --moe-bmm-mc2 --use-pipe-experts --pipe-experts-multi-data= --pipe-experts-multi-stream
        --moe-token-dropping""",
    "--moe-router-topk, with --moe-router-group-topk and --moe-router-topk-scaling-factor": """
        --topk-group= --n-group= --routed-scaling-factor= --moe-router-topk-limited-devices=
        --moe-revert-type-after-topk --moe-router-padding-for-fp8 --moe-router-padding-for-quantization""",
    "--moe-aux-loss-coeff, and --moe-expert-capacity-factor": """
        --moe-device-level-aux-loss-coeff=0 --moe-comm-aux-loss-coeff=0 --moe-train-capacity-factor= --moe-no-drop
        --noisy-gate-policy= --enable-token-rearrange-opt --use-rts --moe-dynamic-padding --moe-use-sinkhorn""",
    "--shared-expert-gate": "--shared-expert-gate-output-dimension=1 --moe-shared-expert-gate",
    "--moe-input-jitter-eps": "--input-jitter",
    "--mtp-num-layers, with standard layers": """
        --mtp-spec= --num-nextn-predict-layers=0 --mtp-loss-scale= --share-mtp-embedding-and-output-weight
        --recompute-mtp-norm --recompute-mtp-layer --mtp-after-norm""",
    "--recompute-granularity or --swap-attention": """
        --checkpoint-activations --recompute-type= --adaptive-recompute-device-swap --adaptive-recompute-device-size=
        --adaptive-recompute-profiling-step= --adaptive-memory-optimization --smart-swap --memory-fragmentation
        --compress-activation= --compress-dense= --compress-optimizer --cpu-offloading-num-layers=0""",
    "--optimizer adam, muon or sgd, with no decay on biases and norms": """
        --no-weight-decay-cond-type= --apply-wd-to-qk-layernorm --quant-states= --quant-grads""",
    "the fixed order of ranks, and the backend's own groups": """
        --model-parallel-size= --use-tp-pp-dp-mapping --use-sharp --use-nccl-ub
        --pipeline-model-parallel-comm-backend= --high-priority-stream-groups= --lazy-mpu-init= --use-nd-matmul
        --nd1-dim1-size= --nd2-dim1-size= --hccl-group-buffer-adaptive --hccl-ep-group-buffer-adaptive-factor=
        --optimize-send-recv-comm --optimize-vpp-send-recv-comm --use-nanopipe --use-nanopipe-swap
        --enable-overlap-ag-with-matmul --enable-overlap-matmul-with-rs
        --enable-backward-overlap-ag-with-matmul --megatron-cp-in-bnsd --context-parallel-kv-cache-policy=
        --unaligned-linear""",
    "--seed, which decides the weights and the samples on every layout": """
        --data-parallel-random-init --te-rng-tracker --inference-rng-tracker""",
    "the eager step that every run has": """
        --jit-compile --enable-cuda-graph --external-cuda-graph --cuda-graph-impl=none --cuda-graph-scope=
        --cuda-graph-warmup-steps= --use-legacy-models --disable-jit-fuser --enable-experimental""",
    "--save, with --save-interval and --keep-last-n-checkpoints": """
        --non-persistent-save-interval= --non-persistent-ckpt-type= --non-persistent-global-ckpt-dir=
        --non-persistent-local-ckpt-dir= --non-persistent-local-ckpt-algo= --save-retain-interval=
        --persistent-save-interval= --replication --replication-jump= --replication-factor=
        --load-main-params-from-ckpt --dist-ckpt-optim-fully-reshardable --dist-ckpt-save-pre-mcore-014""",
    "`megatron-npu convert`": """
        --ckpt-convert-format= --ckpt-convert-save= --ckpt-convert-update-legacy-dist-opt-format --hf-save-dir=
        --only-convert-last-checkpoint""",
    "`torchrun --max-restarts` with --save": """
        --adlr-autoresume --adlr-autoresume-interval= --enable-ft-package --calc-ft-timeouts --inprocess-restart
        --enable-high-availability --enable-optimizer-state-local-copy --enable-hbmfault-repair --enable-worker-reboot
        --distributed-optimizer-no-replica --enable-elastic-training --exit-signal=SIGTERM
        --distributed-timeout-seconds-after-init=""",
    "--on-spike, --check-weight-hash-across-dp-replicas-interval and `megatron-npu verify`": """
        --rerun-mode=disabled --error-injection-rate=0 --error-injection-type= --check-for-spiky-loss
        --check-for-large-grads --result-rejected-tracker-filename= --train-sync-interval= --test-mode""",
    "--profile": """
        --record-memory-history --memory-snapshot-path= --config-logger-dir= --run-workload-inspector-server
        --op-cal-tflops""",
    "--data-path, with files in a mounted folder": """
        --data-args-path= --per-split-data-args-path= --s3-cache-path= --object-storage-cache-path=
        --renormalize-blend-weights --mid-level-dataset-surplus=0.005 --mmap-warmup --disable-msc --streaming
        --hf-datasets-params= --cache-dir= --fim-data --fim-rate= --fim-spm-rate=""",
    "--eval-iters, with --eval-fixed-samples": """
        --full-validation --multiple-validation-sets --eval-micro-batch-size= --eval-global-batch-size=""",
    "the flags themselves": """
        --yaml-cfg= --heterogeneous-layers-config-path= --heterogeneous-layers-config-encoded-json=""",
    "a decoder of text, with --num-layers and --seq-length": """
        --encoder-num-layers= --decoder-num-layers= --encoder-seq-length= --decoder-seq-length= --bert-no-binary-head
        --bert-embedder-type= --bert-load= --mask-prob= --short-seq-prob= --sample-rate= --retriever-seq-length=
        --retro-project-dir= --retro-add-retriever --retro-cyclic-train-iters= --retro-encoder-layers=
        --retro-num-neighbors= --ict-head-size= --ict-load= --vision-pretraining --vision-backbone-type= --img-h=
        --img-w= --patch-dim= --num-classes= --num-channels= --mask-type= --mask-factor= --head-lr-mult=""",
    "`megatron-npu evaluate --tasks`": "--task= --task-data-path=",
    "`megatron-npu generate`": """
        --max-new-tokens= --max-length= --top-k= --top-p= --temperature= --use-kv-cache
        --hf-chat-template --max-tokens-to-oom= --inference-batch-times-seqlen-threshold= --inference-max-requests=
        --inference-max-seq-length= --inference-dynamic-batching --flash-decode""",
}

REFUSED_BY_PREPROCESS: dict[str, str] = {
    "a list of sentences as the record's text, each of which becomes a sequence": "--split-sentences",
    "--prompt-type with a .jinja file": "--prompt-type-path=",
    "a blend in training's --data-path": "--interleave-probs= --mix-strategy=",
    "the handlers of --handler-name, whose records are stored unpadded": """
        --dataset-additional-keys= --script-data-dir= --pad-to-multiple-of=""",
    "the files themselves as --input": "--hf-datasets-params=",
    "the one format, mmap": "--dataset-impl=mmap",
    "the tokenizer as it is stored": "--vocab-extra-ids=0",
}
