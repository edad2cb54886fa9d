"""Batch-invariant Triton kernels. Each `x.py` has its torch reference in `x_ref.py`."""
