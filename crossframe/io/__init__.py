"""Files and databases as sources and sinks, with paths, credentials, digests and leases."""
