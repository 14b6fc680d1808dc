"""Minimising a criterion over log λ."""
