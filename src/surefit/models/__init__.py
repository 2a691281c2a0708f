"""Loading, adapters, quantization, the packed forward pass, and generation."""
