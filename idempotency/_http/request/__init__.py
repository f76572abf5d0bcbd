"""What a request says: its key, its credentials and its meaning."""
