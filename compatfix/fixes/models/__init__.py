"""Loading, configuring, resizing and saving a model or its tokenizer."""
