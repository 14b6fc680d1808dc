"""Pytrees, float types, compiling, batching and devices: what any JAX library needs."""
