"""One function per kernel. Nothing here communicates or reads a config."""
