"""Scores a model on held-out rows, and says whether training made it better."""
