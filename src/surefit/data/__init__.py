"""Prepares the data: files become rows, records, tokens and labels, steps, and finally micro-batches."""
