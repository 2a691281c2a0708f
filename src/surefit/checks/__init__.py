"""What is examined before and during a run, one file a subject."""
