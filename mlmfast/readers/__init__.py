"""From users' files and tables in memory to records."""
