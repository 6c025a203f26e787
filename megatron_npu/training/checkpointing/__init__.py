"""When and where a run saves, and what it resumes from. docs/checkpoints.md describes the policy."""
