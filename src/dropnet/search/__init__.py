"""Finds the records of a result file that have some attributes and lack others."""
