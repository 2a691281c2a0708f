"""Readers turn files and Hub datasets into rows."""
