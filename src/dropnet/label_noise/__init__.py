"""Estimates how often labels are wrong and which ones are, and corrects them for the loop."""
