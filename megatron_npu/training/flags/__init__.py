"""The options of `pretrain`, and the keys of the `fsdp2` file."""
