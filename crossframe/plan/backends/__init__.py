"""Back ends that evaluate a plan. Each matches exhaustively on basis and term types, which mypy checks."""
