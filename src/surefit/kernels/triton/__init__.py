"""Triton kernels. Each launcher equals the torch function of its name in the `kernels` module of its file's name.

No kernel is specialized on the number of tokens, so a new length never compiles a new kernel.
"""

# Triton 3.9 warns if a launch leaves this to its default, which is about to change.
OPTIONS = {"enable_fp_fusion": True}
