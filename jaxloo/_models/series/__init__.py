"""Smoothers of one ordered variable, in O(n): smoothing splines and Whittaker's."""
