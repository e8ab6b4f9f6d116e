"""What listens on the port and calls the app."""
