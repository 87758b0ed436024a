"""Spark infrastructure that is independent of the commands: sessions, tasks and output writers."""
