"""Finding duplicates, without ever holding the whole corpus's hashes in one process.

A unit has keys: a hash of its text, or the bands of its MinHash. It is a duplicate if an earlier
unit has one of them. The first step divides each chunk's keys among buckets, and the second finds
the repeats in each bucket and divides them among the chunks again.
"""

from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import numpy as np
from rensa import RMinHash

from codistill.data.prepare.job import Job
from codistill.data.prepare.plan import CHUNK_BITS
from codistill.data.prepare.similar import mixed, shingles
from codistill.data.prepare.split import batched, units
from codistill.data.prepare.spool import Passage
from codistill.data.prepare.workers import Progress, Step, Workers

BUCKET_BYTES = 1 << 30
"""The text whose keys fill a bucket."""
# Two texts share a band 99% of the time at a Jaccard similarity of 0.8, 15% at 0.5, 0.4% at 0.3.
_BANDS, _ROWS = 20, 7
_KEY = np.dtype([("key", "<u8"), ("unit", "<u8")])
_KEYS, _REPEATS = f"keys{RMinHash.ALGORITHM_VERSION}", "repeats"
_READERS = 16


def steps(job: Job) -> list[tuple[Step, list[int]]]:
    """Each with the sizes of its parts."""
    if job.config.dedup == "none":
        return []
    sizes, buckets = [chunk.size for chunk in job.chunks], _buckets(job)
    return [
        (Step(_KEYS, "hashing", _write_keys), sizes),
        (Step(_REPEATS, "finding duplicates", _write_repeats), [sum(sizes) // buckets] * buckets),
    ]


def duplicates(job: Job, chunk: int) -> set[int]:
    """The units to remove."""
    if job.config.dedup == "none":
        return set()
    return set(_gather(job, _REPEATS, _buckets(job), chunk, np.dtype("<u8")).tolist())


def _buckets(job: Job) -> int:
    return -(-sum(chunk.size for chunk in job.chunks) // BUCKET_BYTES)


def _keys(job: Job, batch: list[Passage]) -> tuple[np.ndarray, int]:
    texts = units(batch)
    if job.config.dedup == "exact":
        digests = (
            blake2b(text.strip().encode(), digest_size=8).digest() for text in texts.values()
        )
        keys = np.frombuffer(b"".join(digests), "<u8")[:, None]
    else:
        hashes, bounds = shingles(list(texts.values()))
        sketch = RMinHash.digest_matrix_from_flat_token_hashes
        signatures = sketch(hashes, bounds.astype(np.uint64), _BANDS * _ROWS, 0).to_rows()
        keys = np.arange(_BANDS, dtype=np.uint64)
        for row in np.array(signatures, np.uint64).reshape(-1, _ROWS, _BANDS).swapaxes(0, 1):
            keys = mixed(mixed(keys) + row)
    table = np.empty(keys.shape, _KEY)
    table["key"], table["unit"] = keys, np.array(list(texts))[:, None]
    return table.ravel(), sum(map(len, texts.values()))


def _write_keys(job: Job, chunk: int, workers: Workers, progress: Progress) -> None:
    if job.folder.has(_KEYS, chunk):  # Another share may have got here first.
        return
    tables = [np.empty(0, _KEY)]
    for table, size in workers.map(_keys, batched(job.text(chunk))):
        tables.append(table)
        progress.advance(size)
    table, buckets = np.concatenate(tables), _buckets(job)
    _scatter(job, _KEYS, chunk, table, table["key"] % buckets, buckets)


def _write_repeats(job: Job, bucket: int, workers: Workers, progress: Progress) -> None:
    if job.folder.has(_REPEATS, bucket):
        return
    table = _gather(job, _KEYS, len(job.chunks), bucket, _KEY)
    table = table[table["key"].argsort(kind="stable")]  # The units were in order.
    repeats = np.unique(table["unit"][1:][table["key"][1:] == table["key"][:-1]])
    _scatter(job, _REPEATS, bucket, repeats, repeats >> CHUNK_BITS, len(job.chunks))


def _scatter(
    job: Job, step: str, number: int, rows: np.ndarray, to: np.ndarray, count: int
) -> None:
    """Store where the rows for each of `count` readers start and end, and then the rows."""
    order = to.argsort(kind="stable")
    bounds = 8 * (count + 1) + rows.itemsize * to[order].searchsorted(np.arange(count + 1))
    job.folder.write(step, number, bounds.astype("<u8").tobytes() + rows[order].tobytes())


def _gather(job: Job, step: str, files: int, reader: int, dtype: np.dtype) -> np.ndarray:
    def read(number: int) -> bytes:
        bounds = job.folder.read(step, number, 8 * reader, 8 * reader + 16)
        start, stop = np.frombuffer(bounds, "<u8").tolist()
        return job.folder.read(step, number, start, stop) if stop > start else b""

    with ThreadPoolExecutor(_READERS) as pool:
        return np.frombuffer(b"".join(pool.map(read, range(files))), dtype)
