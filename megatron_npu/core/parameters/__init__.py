"""A parameter's sharding record, and its initial value by name."""
