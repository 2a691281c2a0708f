"""Recognises what a row holds, and turns it into a record that no template has touched yet."""
