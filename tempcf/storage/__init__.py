"""Stored features and models: paths, manifests, checksums and atomic commits. No Spark."""
