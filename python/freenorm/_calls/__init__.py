"""What a call is made of, and the checks of its arguments."""
