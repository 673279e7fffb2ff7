"""MLPerf's variable-length rows, and its rows that pack several sequences."""

import numpy as np

from codistill.data.rows import Rows


def padded(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix of int64 with zeros after each row's end, and where those ends are."""
    if values.dtype != object:
        matrix = values.reshape(len(values), -1).astype(np.int64)
        return matrix, np.full(len(matrix), matrix.shape[1])
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    matrix = np.zeros((len(values), max(1, lengths.max())), np.int64)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = np.concatenate(list(values))
    return matrix, lengths


def unpacked(rows: Rows, sizes: np.ndarray) -> Rows:
    """A row for each sequence. `sizes` and the rows' pair labels are `[rows, most sequences]`."""
    lengths = sizes[sizes > 0]
    source = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None]
    target = np.arange(lengths.max()) < lengths[:, None]

    def spread(values: np.ndarray, fill: int) -> np.ndarray:
        result = np.full(target.shape, fill, values.dtype)
        result[target] = values[source]
        return result

    ids, segments = spread(rows.input_ids, 0), spread(rows.segment_ids, 0)
    pairs = rows.next_sentence_labels[sizes > 0]
    return Rows(ids, segments, lengths, spread(rows.labels, -1), pairs)
