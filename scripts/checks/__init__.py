"""What the check_*.py scripts share."""
