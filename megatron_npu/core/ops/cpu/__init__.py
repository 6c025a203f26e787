"""The ops that are tuned for a CPU's threads and caches."""
