"""In-memory data structures and their algorithms. No Spark and no I/O."""
