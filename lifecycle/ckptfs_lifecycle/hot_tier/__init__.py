"""Keeping the hot files within their limits."""
