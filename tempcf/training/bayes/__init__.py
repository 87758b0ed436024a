"""Learned priors, Langevin noise and posterior averaging."""
