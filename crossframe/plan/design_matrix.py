"""The sparse design matrix of a basis that maps a row to several buckets."""

from dataclasses import dataclass
from functools import cached_property, reduce

from scipy.sparse import csr_array

from crossframe.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class DesignMatrix:
    """A [row, bucket] matrix stored as a product of `factors`, which for text is far smaller than the product."""

    factors: tuple[csr_array, ...]

    def sum_by_row(self, table: Floats) -> Floats:
        """Multiply by the matrix, mapping [..., bucket] to [..., row]."""
        return reduce(lambda values, factor: factor @ values, reversed(self.factors), table.T).T

    def sum_by_bucket(self, values: Floats) -> Floats:
        """Multiply by the transpose, mapping [..., row] to [..., bucket]."""
        return reduce(lambda sums, factor: factor @ sums, self._transposed_factors, values.T).T

    def take(self, row_indices: Ints) -> "DesignMatrix":
        return DesignMatrix((self.factors[0][row_indices], *self.factors[1:]))

    @cached_property
    def _transposed_factors(self) -> list[csr_array]:
        return [factor.T for factor in self.factors]  # type: ignore[misc]
