"""A task supplies the data and the loss of a run, for either engine."""
