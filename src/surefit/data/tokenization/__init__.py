"""Turns records into token ids and labels, through a chat template."""
