"""The library. It takes configs and process groups, and never reads the command line."""
