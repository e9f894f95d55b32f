"""The C++ core, which reads launch tables and launches kernels."""
