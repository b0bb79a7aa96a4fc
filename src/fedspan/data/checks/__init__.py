"""Checks that the sites write each column alike. They ride on the survey, and add no exchange."""
