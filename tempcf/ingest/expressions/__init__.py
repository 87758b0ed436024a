"""Spark SQL expressions that parse ids, numbers and timestamps."""
