"""Time xentops beside other libraries."""
