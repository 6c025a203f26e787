"""What exists only for programs written against Megatron. Megatron's own module paths re-export it."""
