"""Likelihoods that take a parameter, for `family=`. The others go by name, such as "binomial" and "poisson"."""

from jaxloo._models.glm.families import custom, huber, multinomial, negative_binomial, tweedie

__all__ = ["custom", "huber", "multinomial", "negative_binomial", "tweedie"]
