"""Everything that is computed from a model at given λ."""
