"""Which rank writes or reads each shard, and when."""
