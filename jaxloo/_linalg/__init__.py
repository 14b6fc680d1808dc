"""Products, factorisations and tolerances."""
