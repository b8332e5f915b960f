"""Parse text as numbers, dates, lists and levels, for a column or a single value."""
