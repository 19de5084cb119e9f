"""The lazy value and its NumPy face."""
