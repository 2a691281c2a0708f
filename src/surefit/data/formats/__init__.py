"""Recognises a row's format, and turns the row into a record that is independent of any template or tokenizer."""
