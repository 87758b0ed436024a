"""Terms that are fitted to the residuals of the trained tables."""
