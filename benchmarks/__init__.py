"""What produces each figure in the docs, and the trial of a GPU. Run its modules from the top of a clone."""
