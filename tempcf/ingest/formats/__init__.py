"""One reader per source format. Each returns a `RawTable`."""
