"""From files to micro-batches: preprocessing, samples, and the loader."""
