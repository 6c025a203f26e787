"""Tokenized corpora, and the training samples that are cut from them."""
