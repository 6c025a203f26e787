"""From raw corpus files to `.bin` and `.idx` pairs, for the `preprocess` command and for training's start-up."""
