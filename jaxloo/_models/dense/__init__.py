"""Smoothers that factorise a dense matrix: regression on a design matrix, and kernels."""
