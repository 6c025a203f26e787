"""Names that programs written for Megatron import from its ties to other libraries."""
