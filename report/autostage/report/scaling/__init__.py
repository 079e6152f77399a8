"""A scaling study: the settings that it tries, their results, and its CSV file and plots."""
