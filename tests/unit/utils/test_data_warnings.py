from crossframe.utils.data_warnings import DataWarning, WarningCode, deduplicate_warnings


def test_deduplicate_keeps_first_warning_per_code_and_column():
    first = DataWarning(WarningCode.UNSEEN_LEVELS, "12 rows", "shop")
    repeated = DataWarning(WarningCode.UNSEEN_LEVELS, "40 rows", "shop")
    other_column = DataWarning(WarningCode.UNSEEN_LEVELS, "12 rows", "street")
    other_code = DataWarning(WarningCode.UNPARSED_VALUES, "12 rows", "shop")
    assert deduplicate_warnings([first, repeated, other_column, other_code]) == (first, other_column, other_code)


def test_deduplicate_keeps_distinct_warnings_without_column():
    warnings = tuple(DataWarning(WarningCode.TRAINING_ROWS, f"{name} is training data") for name in ("a.csv", "b.csv"))
    assert deduplicate_warnings([*warnings, warnings[0]]) == warnings
