# A small Qwen3-MoE, trained from scratch. fsdp2_moe.sh adds the paths and the sizes that depend on the machine.
# `megatron-npu fsdp2 --help` lists every key.
model:
  train_from_scratch: true

data:
  cutoff_len: 128

training:
  stage: pt
  per_device_train_batch_size: 8
  max_steps: 200
  lr: 3e-3
  min_lr: 3e-4
  warmup_ratio: 0.05
  weight_decay: 0.1
  logging_steps: 10
  save_steps: 100
  seed: 1234
