"""The Spark driver of each command, one module per command."""
