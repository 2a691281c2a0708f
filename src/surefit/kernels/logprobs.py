from surefit.kernels.loss import SLICES_KEPT

__all__ = ["SLICES_KEPT"]
