"""Where records, counts and trace events go."""
