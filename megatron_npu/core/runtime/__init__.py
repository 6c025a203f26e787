"""What the ranks of a job share: their layout, their collectives, and their failures."""
