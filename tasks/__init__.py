"""One Prefect task for each step: cache, retry, log and publish around a call to the engine."""
