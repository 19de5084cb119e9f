"""The kernels, built once per CPU target and precision, and their OpenMP runtime."""
