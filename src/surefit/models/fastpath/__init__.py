"""Packing and fused layers are turned on here, each only once it has matched the plain model."""
