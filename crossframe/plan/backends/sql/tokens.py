"""Sum lookup values over the tokens of each distinct text, as `plan.tokens` does, using only equi-joins."""

from crossframe.plan.backends.sql.dialects import Dialect
from crossframe.plan.backends.sql.stages import PREVIOUS_STAGE
from crossframe.plan.bases import TokenBasis


def build_token_sum_ctes(dialect: Dialect, basis: TokenBasis, text: str, lookup: str, n_tables: int) -> dict[str, str]:
    """Return CTEs by name. The last has each distinct `text` as `lookup_key`, with its sums v0, v1, ...

    Each CTE is referenced as few times as possible, since Spark recomputes it for every reference.
    """
    texts, terms, term_sums, sums = (f"{lookup}{name}" for name in ("texts", "terms", "termsums", "sums"))
    values = [f"v{index}" for index in range(n_tables)]
    term_aggregates = ", ".join(f"SUM(CAST({value} AS {dialect.double_type})) AS {value}" for value in values)
    divisor = "" if basis.separator else f" / SQRT(CAST(1 + SUM(matches) AS {dialect.double_type}))"
    text_aggregates = ", ".join(f"SUM({value}){divisor} AS {value}" for value in values)
    return {
        texts: f"SELECT lookup_key, {dialect.row_key.format(x='lookup_key')} AS text_id "
        f"FROM (SELECT DISTINCT {text} AS lookup_key FROM {PREVIOUS_STAGE} WHERE {text} IS NOT NULL) AS distinct_texts",
        terms: _build_terms_query(dialect, basis, texts),
        term_sums: f"SELECT term, COUNT(*) AS matches, {term_aggregates} "
        f"FROM ({_build_tokens_query(dialect, basis, terms)}) AS tokens "
        f"JOIN {lookup} ON {lookup}.lookup_key = token GROUP BY term",
        sums: f"SELECT lookup_key, {', '.join(values)} FROM {texts} JOIN (SELECT text_id, {text_aggregates} "
        f"FROM {terms} JOIN {term_sums} USING (term) GROUP BY text_id) AS text_sums USING (text_id)",
    }


def _build_terms_query(dialect: Dialect, basis: TokenBasis, texts: str) -> str:
    """Select each text's distinct terms, with the word count of each."""
    part, ordinal = dialect.split_part, dialect.split_ordinal
    split = dialect.split.format(table=texts, x="lookup_key", separator=dialect.quote_literal(basis.separator or " "))
    if basis.separator:
        return f"SELECT DISTINCT text_id, ' ' || TRIM({part}) || ' ' AS term FROM {split}"
    next_word = f"LEAD({part}) OVER (PARTITION BY text_id ORDER BY {ordinal})"
    return (
        "SELECT DISTINCT text_id, ' ' || word || CASE n WHEN 1 THEN '' ELSE ' ' || next_word END || ' ' AS term, n "
        f"FROM (SELECT text_id, {part} AS word, {next_word} AS next_word FROM {split} WHERE {part} <> '') AS words "
        f"CROSS JOIN {_build_numbers_table((1, 2))} WHERE n = 1 OR next_word IS NOT NULL"
    )


def _build_tokens_query(dialect: Dialect, basis: TokenBasis, terms: str) -> str:
    """Select each distinct term's tokens: the term itself (n = 0) and, for a word, its n-grams."""
    if basis.separator:
        return f"SELECT DISTINCT term, term AS token FROM {terms}"
    # Splitting a string of LENGTH(word) spaces generates one row per character position.
    starts = dialect.split.format(
        table=f"(SELECT DISTINCT term, n = 1 AS is_word FROM {terms}) AS distinct_terms",
        x=dialect.repeat_spaces.format(x="CASE WHEN is_word THEN LENGTH(term) ELSE 1 END"),
        separator="' '",
    )
    return (
        "SELECT term, CASE n WHEN 0 THEN term ELSE SUBSTR(term, start, n) END AS token "
        f"FROM (SELECT term, is_word, {dialect.split_ordinal} AS start FROM {starts}) AS starts "
        f"CROSS JOIN {_build_numbers_table((0, *basis.lengths))} "
        "WHERE CASE n WHEN 0 THEN start = 1 ELSE is_word AND start + n - 1 <= LENGTH(term) END"
    )


def _build_numbers_table(values: tuple[int, ...]) -> str:
    return f"({' UNION ALL '.join(f'SELECT {value} AS n' for value in values)}) AS numbers"
