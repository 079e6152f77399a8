"""Computes the geometry and the numbers of each section of the page. The templates turn them into markup."""
