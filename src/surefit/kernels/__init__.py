"""The tuned paths. Each has a plain counterpart, and tests hold the two equal in value and in gradient."""
