"""The public functions, apart from attention."""
