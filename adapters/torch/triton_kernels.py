"""The Triton kernels. Each takes a table in device memory, so one launch reads any number of tensors."""

import triton
import triton.language as tl

from trainprobe.kernels import backend, checksum, signals

CHUNK_WORDS, RESULT_WORDS = 7, 8
_CHUNK_WORDS, _RESULT_WORDS = tl.constexpr(CHUNK_WORDS), tl.constexpr(RESULT_WORDS)
_INFINITY, _NO_KEY = tl.constexpr(backend.INFINITY_BITS), tl.constexpr(backend.NO_KEY)
_BLOCK_WORDS = tl.constexpr(checksum.BLOCK_WORDS)
_SAMPLE, _RUN, _RUNS = tl.constexpr(signals.SAMPLE), tl.constexpr(signals.RUN), tl.constexpr(backend.RUNS)


@triton.jit
def _block_weight(block: tl.tensor) -> tl.tensor:
    z = (block + (_BLOCK_WORDS + 1)).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (z ^ (z >> 31)) | 1


@triton.jit
def stats(
    chunks: tl.tensor, keys: tl.tensor, divisor: tl.tensor, out: tl.tensor,
    DTYPE: tl.constexpr, WIDTH: tl.constexpr, DIVIDES: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk is a tensor's address, the elements `start:stop`, and the tensor's `Shard.position`.

    Lane i always reads element i of a checksum block, so its key is applied once, after the loop.
    """
    chunk = chunks + tl.program_id(0).to(tl.int64) * _CHUNK_WORDS
    address, start, stop = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    first, run, stride, skip = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5), tl.load(chunk + 6)
    BITS: tl.constexpr = tl.uint32 if DTYPE == "float32" else tl.uint16
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    lanes = tl.arange(0, WIDTH)
    high, low = tl.full([WIDTH], _NO_KEY, tl.int32), tl.full([WIDTH], _NO_KEY, tl.int32)
    total, squares = tl.zeros([WIDTH], tl.float64), tl.zeros([WIDTH], tl.float64)
    counts = tl.zeros([WIDTH], tl.int32)  # NaN, Inf and zeros, in 10 bits each: a chunk has fewer than 1,024 stretches
    weighed = tl.zeros([WIDTH], tl.uint64)
    column = (start + skip) % run
    home = first + (start + skip) // run * stride + column
    while start < stop:
        within = home % WIDTH
        count = tl.minimum(tl.minimum(WIDTH - within, run - column), stop - start)
        origin = address + (start - within) * SIZE
        used = (lanes >= within.to(tl.int32)) & (lanes < (within + count).to(tl.int32))
        if (count == WIDTH) & (origin % 16 == 0):
            raw = tl.load(tl.multiple_of(origin.to(tl.pointer_type(BITS)), 16) + lanes)
        else:
            raw = tl.load(origin.to(tl.pointer_type(BITS)) + lanes, used, 0)
        if DTYPE == "float16":
            values = raw.to(tl.float16, bitcast=True).to(tl.float32)
        elif DTYPE == "bfloat16":
            values = (raw.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        else:
            values = raw.to(tl.float32, bitcast=True)
            if DIVIDES:
                values = tl.where(used, tl.div_rn(values, tl.load(divisor)), 0.0)
                raw = values.to(tl.uint32, bitcast=True)
        weighed += raw.to(tl.uint64) * _block_weight(home // WIDTH)
        bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        finite = used & (size < _INFINITY)
        key = tl.where(bits < 0, -size, size)
        high, low = tl.maximum(high, tl.where(finite, key, _NO_KEY)), tl.maximum(low, tl.where(finite, -key, _NO_KEY))
        wide = tl.where(finite, values, 0.0).to(tl.float64)
        total += wide
        squares += wide * wide
        counts += tl.where(
            size > _INFINITY, 1, tl.where(size == _INFINITY, 1 << 10, tl.where(used & (size == 0), 1 << 20, 0))
        )
        start += count
        column += count
        home += count + tl.where(column == run, stride - run, 0)
        column = tl.where(column == run, 0, column)
    weights = tl.load(keys + lanes * SIZE // 4).to(tl.uint64) << (lanes * SIZE % 4 * 8).to(tl.uint64)
    result = out + tl.program_id(0).to(tl.int64) * _RESULT_WORDS
    tl.store(result, tl.max(high).to(tl.int64))
    tl.store(result + 1, tl.max(low).to(tl.int64))
    tl.store(result + 2, tl.sum(total).to(tl.int64, bitcast=True))
    tl.store(result + 3, tl.sum(squares).to(tl.int64, bitcast=True))
    tl.store(result + 4, tl.sum(counts & 1023).to(tl.int64))
    tl.store(result + 5, tl.sum(counts >> 10 & 1023).to(tl.int64))
    tl.store(result + 6, tl.sum(counts >> 20).to(tl.int64))
    tl.store(result + 7, tl.sum(weighed * weights).to(tl.int64, bitcast=True))


@triton.jit
def samples(table: tl.tensor, chances: tl.tensor, out: tl.tensor) -> None:
    """A row of `table` is a tensor's address and size, and where in `out` its sample starts."""
    row = table + tl.program_id(0).to(tl.int64) * 3
    source, numel, target = tl.load(row).to(tl.pointer_type(out.dtype.element_ty)), tl.load(row + 1), tl.load(row + 2)
    lanes = tl.arange(0, _SAMPLE).to(tl.int64)
    run = lanes // _RUN
    low, high = run * (numel // _RUN) // _RUNS, (run + 1) * (numel // _RUN) // _RUNS
    scattered = (low + (tl.load(chances + run) * (high - low) >> 24)) * _RUN + lanes % _RUN
    values = tl.load(source + tl.where(numel > _SAMPLE, scattered, lanes), lanes < numel)
    tl.store(out + target + lanes, values, lanes < numel)
