"""The public plan, which prepares, explains and monitors new rows. It imports no training code."""
