"""Each workload makes its inputs, and offers freenorm and its baselines as ways to run them."""
