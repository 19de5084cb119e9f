"""Pooling and patches."""
