"""The training application: flags, set-up, loop, logging and checkpoint policy."""
