"""The `_packed_` files of fine-tuning: writing them, reading them, and the order of their records."""
