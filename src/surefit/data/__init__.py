"""Files -> rows -> records -> tokens and labels -> steps -> micro-batches."""
