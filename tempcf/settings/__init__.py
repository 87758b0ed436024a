"""Validated settings, grouped by job."""
