"""Additive models: terms over the columns of a table, fitted as one penalised regression."""
