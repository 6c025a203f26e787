"""Engines build a model and its optimizer, and run steps on them: Megatron's, or FSDP2 on a Hugging Face model."""
