"""Detects trouble in a long run: loss spikes, replicas that differ, and slow ranks. See docs/operating.md."""
