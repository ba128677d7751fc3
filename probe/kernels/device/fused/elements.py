"""Holds what the Triton kernels share. Like all modules but `wide_scan`, it uses only the subset that Ascend supports.

That subset has no unsigned type and no float64. Its 64-bit arithmetic and its integer comparisons are scalar only.
"""

import triton
import triton.language as tl

from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.device import backend

# A tensor's row in the table has its element count, the start of its sample, the offset of its runs in the table of run
# starts, and for a strided tensor the size and stride of its two inner axes and the stride of the outer one.
TENSOR_WORDS = tl.constexpr(8)
# A chunk's row is its tensor's index, the elements `start:stop` (under 2**20), and the tensor's `Shard.position`.
CHUNK_WORDS = tl.constexpr(7)
RESULT_WORDS = tl.constexpr(8)
INFINITY, BLOCK_WORDS = tl.constexpr(backend.INFINITY_BITS), tl.constexpr(checksum.BLOCK_WORDS)


@triton.jit
def pointer(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Cast an integer address to a pointer to `TYPE`."""
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def strided_offsets(tensor: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Convert flat int32 indices to storage offsets in a strided tensor. `tensor` points to its row in the table."""
    inner, middle = tl.load(tensor + 3).to(tl.int32), tl.load(tensor + 5).to(tl.int32)
    rest = index // inner
    outer = rest // middle
    offsets = (index - rest * inner) * tl.load(tensor + 4).to(tl.int32)
    return (
        offsets + (rest - outer * middle) * tl.load(tensor + 6).to(tl.int32) + outer * tl.load(tensor + 7).to(tl.int32)
    )


@triton.jit
def load_bits(address: tl.tensor, offsets: tl.tensor, used: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load the elements at `offsets` into the low bits of int32 words, with 0 where the mask `used` is false."""
    if DTYPE == "float32":
        bits = tl.load(pointer(address, tl.int32) + offsets, used, 0)
    else:
        bits = tl.load(pointer(address, tl.int16) + offsets, used, 0).to(tl.int32) & 0xFFFF
    return bits


@triton.jit
def unscaled(bits: tl.tensor, divisor: tl.tensor, DIVIDES: tl.constexpr) -> tl.tensor:
    """Divide float32 values, given and returned as bits, by the loss scale at the address `divisor`, if `DIVIDES`."""
    if DIVIDES:
        quotient = tl.div_rn(bits.to(tl.float32, bitcast=True), tl.load(pointer(divisor, tl.float32)))
        bits = quotient.to(bits.dtype, bitcast=True)
    return bits


@triton.jit
def value(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert the `DTYPE` element in the low bits of each word to float32."""
    if DTYPE == "float16":
        values = (bits.to(tl.int32) << 16 >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.jit
def block_weight(block: tl.tensor) -> tl.tensor:
    """Return the checksum weight of the 8 KiB block with this index, as `checksum.block_weights` does.

    The constants are signed, and a mask makes each shift logical.
    """
    z = (block.to(tl.int64) + (BLOCK_WORDS + 1)) * -0x61C8864680B583EB
    z = (z ^ (z >> 30 & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    z = (z ^ (z >> 27 & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (z ^ (z >> 31 & 0x1FFFFFFFF)) | 1
