"""Regression that is too big to factorise: X and the penalties are only ever applied to vectors."""
