"""An exact inner-product index over millions of embeddings, held on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Rows are stored in blocks of one shape, so that the product compiles once and appending rows
# does not copy the earlier ones.
BLOCK_ROW_COUNT = 8192


class EmbeddingIndex:
    """An append-only float16 matrix of `width` columns. `index @ vector` scores every row.

    The exact product takes about 0.1 s for 100 hours of video, so an approximate index is not
    needed.
    """

    def __init__(self, width: int) -> None:
        self._full_blocks: list[jax.Array] = []
        self._partial_block = np.zeros((BLOCK_ROW_COUNT, width), np.float16)
        self._row_count = 0

    def append_rows(self, rows: Float[np.ndarray, "rows width"]) -> int:
        """Appends `rows`, and returns the index that the first of them now has."""
        first_index = self._row_count
        while len(rows):
            offset = self._row_count % BLOCK_ROW_COUNT
            copy_count = min(len(rows), BLOCK_ROW_COUNT - offset)
            self._partial_block[offset : offset + copy_count] = rows[:copy_count]
            self._row_count += copy_count
            rows = rows[copy_count:]
            if self._row_count % BLOCK_ROW_COUNT == 0:
                self._full_blocks.append(jax.device_put(self._partial_block))
                self._partial_block = np.zeros_like(self._partial_block)
        return first_index

    def __matmul__(self, vector: Float[np.ndarray, " width"]) -> Float[np.ndarray, " rows"]:
        """Returns the inner product of each row with `vector`, computed in float32."""
        blocks = (*self._full_blocks, self._partial_block)
        products = [_multiply_block(block, vector) for block in blocks]
        return np.concatenate(products)[: self._row_count]


@jax.jit
def _multiply_block(rows: Float[Array, "rows width"], vector: Float[Array, " width"]) -> Array:
    return jnp.dot(rows.astype(jnp.float32), vector, precision="highest")
