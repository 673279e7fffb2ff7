"""Reading the user's text and tables."""
