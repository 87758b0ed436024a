"""Training that starts from the parameters of a previous model."""
