"""Running plain NumPy code on lazy values."""
