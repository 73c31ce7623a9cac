"""The loops that act and learn, and the processes that run them."""
