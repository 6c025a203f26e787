"""Trains a Hugging Face model as it is, from a YAML file. docs/fsdp2.md describes the keys."""
