"""Keeps the hot files within their limits."""
