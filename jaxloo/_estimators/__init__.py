"""The estimators of `jaxloo.sklearn`."""
