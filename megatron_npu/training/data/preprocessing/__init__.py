"""Turns raw corpus files into indexed datasets, for the `preprocess` command and at the start of training."""
