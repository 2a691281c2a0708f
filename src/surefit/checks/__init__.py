"""Holds the checks that run before and during training, with one file for each subject."""
