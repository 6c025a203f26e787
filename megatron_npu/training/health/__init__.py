"""What shows that a long run has gone wrong: spikes in its loss, and replicas that differ."""
