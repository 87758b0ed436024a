"""The process group, and what each worker process runs."""
