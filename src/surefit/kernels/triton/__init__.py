"""Triton kernels. Each launcher equals the torch function of its name, in the module of the same name above.

A count of tokens sets only the grid, or is not specialized on, so that a new length never compiles a new kernel.
"""

# Triton 3.9 warns if a launch leaves this to its default, which is about to change.
OPTIONS = {"enable_fp_fusion": True}
