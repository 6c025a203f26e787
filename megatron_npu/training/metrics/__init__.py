"""The log line and its sinks, reported losses, and the profiler."""
