"""LoRA's files: peft's folders, the adapters in checkpoints, and the base that they belong to."""
