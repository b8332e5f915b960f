"""The training data as coders see it: sufficient statistics, bases and input screening."""
