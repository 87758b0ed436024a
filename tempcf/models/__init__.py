"""Model declarations and their forward pass. No Spark and no I/O."""
