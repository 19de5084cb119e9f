"""Dropout and Bernoulli draws."""
