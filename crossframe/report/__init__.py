"""Effects, importance, the HTML report and plots."""
