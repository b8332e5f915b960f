"""Compare new data with the training data: drift, and overlap with the training rows."""
