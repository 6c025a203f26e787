"""The distributed runtime: joining a job, the layout of ranks, collectives, and handling failures."""
