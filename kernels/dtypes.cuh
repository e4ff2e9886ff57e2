// Decoding eight consecutive values of a row, in each type that a checkpoint stores. `dtype.rs` in the backend crate
// does the same on the host.
//
// A row starts at a multiple of 16 bytes, and `col` is a multiple of 8. GGUF's blocks are laid out as in ggml, and those
// whose size is not a multiple of 8 are read in shorter loads.
#pragma once
#include "matrix.cuh"

enum Dtype { F32, F16, BF16, E4M3, E5M2, I8, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K };

// Converts f16 to f32.
INLINE float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

template <typename T>
INLINE T read(const u8* at) {
    return __ldg(reinterpret_cast<const T*>(at));
}

INLINE float read_f16(const u8* at) { return widen_f16(read<u16>(at)); }

// Four bytes from an address that is a multiple of ALIGNMENT.
template <int ALIGNMENT>
INLINE u32 read_word(const u8* at) {
    return ALIGNMENT >= 4 ? read<u32>(at) : read<u16>(at) | u32(read<u16>(at + 2)) << 16;
}

// Eight unsigned bytes, worked on four at a time.
struct Bytes {
    u32 low, high;

    // Of each byte, the COUNT bits from bit `first` on, moved to bit TO.
    template <int COUNT, int TO = 0>
    INLINE Bytes bits(u32 first) const {
        constexpr u32 MASK = 0x01010101u * ((1 << COUNT) - 1);
        return {(low >> first & MASK) << TO, (high >> first & MASK) << TO};
    }

    INLINE Bytes operator|(Bytes other) const { return {low | other.low, high | other.high}; }

    // Byte `i` as the upper byte of a word.
    INLINE u32 upper(int i) const { return __byte_perm(i < 4 ? low : high, 0, 0x0444 + i % 4 * 0x1000); }

    // `scale * (byte - zero) + shift`. A byte is put into the mantissa of 2^23, which is quicker than converting it.
    INLINE Eight values(float zero, float scale, float shift = 0) const {
        Eight x;
        EACH(i) {
            const float raised = __uint_as_float(__byte_perm(i < 4 ? low : high, 0x4b000000u, 0x7440 + i % 4));
            x[i] = fmaf(raised - (8388608.0f + zero), scale, shift);
        }
        return x;
    }

    INLINE Eight signed_values(float scale) const {
        return Bytes{low ^ 0x80808080u, high ^ 0x80808080u}.values(128, scale);
    }
};

template <int ALIGNMENT>
INLINE Bytes read_bytes(const u8* at) {
    if constexpr (ALIGNMENT >= 8) {
        const uint2 both = read<uint2>(at);
        return {both.x, both.y};
    } else {
        return {read_word<ALIGNMENT>(at), read_word<ALIGNMENT>(at + 4)};
    }
}

// The 4-bit codes from value `at` on of a block of 32, whose 16 bytes hold the first half in their low nibbles.
template <int ALIGNMENT>
INLINE Bytes nibbles(const u8* codes, u32 at) {
    return read_bytes<ALIGNMENT>(codes + at % 16).template bits<4>(at / 16 * 4);
}

// The fifth bits that go with `nibbles`, from a block's 32 of them. The product moves bit i of a nibble to byte i.
INLINE Bytes fifth_bits(const u8* all, u32 at) {
    const u32 own = read<u8>(all + at / 8);
    return Bytes{own % 16 * 0x204081, own / 16 * 0x204081}.bits<1, 4>(0);
}

// The 2-bit codes from value `at` on of a block of 256, in whose 64 bytes each half has 32.
template <int ALIGNMENT>
INLINE Bytes bit_pairs(const u8* codes, u32 at) {
    return read_bytes<ALIGNMENT>(codes + at / 128 * 32 + at % 32).template bits<2>(at / 32 % 4 * 2);
}

// Q4_K and Q5_K. A block starts with two f16 factors, and a 6-bit scale and minimum for each group of 32 values.
template <bool FIVE_BITS>
INLINE Eight decode_with_minimums(const u8* block, u32 at) {
    const uint4 head = read<uint4>(block);
    const u32 group = at / 32;
    // The first four groups have the low six bits of a byte each. The others have a nibble, and the two bits left over.
    const u32 scales = group < 4 ? head.y & 0x3f3f3f3f : (head.w & 0x0f0f0f0f) | (head.y >> 2 & 0x30303030);
    const u32 minimums = group < 4 ? head.z & 0x3f3f3f3f : (head.w >> 4 & 0x0f0f0f0f) | (head.z >> 2 & 0x30303030);
    const float scale = widen_f16(head.x) * float(scales >> group % 4 * 8 & 0xff);
    const float minimum = widen_f16(head.x >> 16) * float(minimums >> group % 4 * 8 & 0xff);
    Bytes codes = read_bytes<8>(block + (FIVE_BITS ? 48 : 16) + group / 2 * 32 + at % 32).bits<4>(group % 2 * 4);
    if (FIVE_BITS) codes = codes | read_bytes<8>(block + 16 + at % 32).bits<1, 4>(group);
    return codes.values(0, scale, -minimum);
}

template <Dtype DTYPE>
INLINE Eight decode(const u8* row, u32 col) {
    constexpr u32 VALUES = DTYPE >= Q2_K ? 256 : 32;
    const u32 index = col / VALUES, at = col % VALUES;
    Eight x;
    if constexpr (DTYPE == F32) {
        x = load_f32(reinterpret_cast<const float*>(row) + col);
    } else if constexpr (DTYPE == F16) {
        const uint4 bits = read<uint4>(row + 2 * col);
        const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
        EACH(i) x[i] = widen_f16(words[i / 2] >> i % 2 * 16);
    } else if constexpr (DTYPE == BF16) {
        x = unpack(read<uint4>(row + 2 * col));
    } else if constexpr (DTYPE == E4M3) {
        // The code's bits are put in an f32's, and the product makes up for the two formats' different biases.
        const Bytes codes = read_bytes<8>(row + col);
        EACH(i) {
            const float value = __uint_as_float(int(codes.upper(i)) >> 4 & 0x87f00000u) * 0x1p120f;
            x[i] = fabsf(value) > 448 ? __uint_as_float(0x7fc00000u) : value;
        }
    } else if constexpr (DTYPE == E5M2) {
        const Bytes codes = read_bytes<8>(row + col);
        EACH(i) x[i] = widen_f16(codes.upper(i) >> 16);
    } else if constexpr (DTYPE == I8) {
        x = read_bytes<8>(row + col).signed_values(1);
    } else if constexpr (DTYPE == Q4_0) {
        const u8* block = row + 18 * index;
        x = nibbles<2>(block + 2, at).values(8, read_f16(block));
    } else if constexpr (DTYPE == Q4_1) {
        const u8* block = row + 20 * index;
        x = nibbles<4>(block + 4, at).values(0, read_f16(block), read_f16(block + 2));
    } else if constexpr (DTYPE == Q5_0) {
        const u8* block = row + 22 * index;
        x = (nibbles<2>(block + 6, at) | fifth_bits(block + 2, at)).values(16, read_f16(block));
    } else if constexpr (DTYPE == Q5_1) {
        const u8* block = row + 24 * index;
        x = (nibbles<8>(block + 8, at) | fifth_bits(block + 4, at)).values(0, read_f16(block), read_f16(block + 2));
    } else if constexpr (DTYPE == Q8_0) {
        const u8* block = row + 34 * index;
        x = read_bytes<2>(block + 2 + at).signed_values(read_f16(block));
    } else if constexpr (DTYPE == Q2_K) {
        // Each group of 16 values has a byte: its scale in the low nibble, and its minimum in the high one.
        const u8* block = row + 84 * index;
        const u32 both = read<u8>(block + at / 16), factors = read<u32>(block + 80);
        const float scale = widen_f16(factors) * float(both % 16), minimum = widen_f16(factors >> 16) * float(both / 16);
        x = bit_pairs<4>(block + 16, at).values(0, scale, -minimum);
    } else if constexpr (DTYPE == Q3_K) {
        // Each group of 16 values has a 6-bit scale: a nibble in the first eight bytes, and two bits in the next four.
        const u8* block = row + 110 * index;
        const u32 group = at / 16;
        const u32 low = read<u8>(block + 96 + group % 8) >> group / 8 * 4 & 15;
        const u32 high = read<u8>(block + 104 + group % 4) >> group / 4 * 2 & 3;
        const Bytes codes = bit_pairs<2>(block + 32, at) | read_bytes<2>(block + at % 32).bits<1, 2>(at / 32);
        x = codes.values(4, read_f16(block + 108) * float(int(low | high << 4) - 32));
    } else if constexpr (DTYPE == Q4_K) {
        x = decode_with_minimums<false>(row + 144 * index, at);
    } else if constexpr (DTYPE == Q5_K) {
        x = decode_with_minimums<true>(row + 176 * index, at);
    } else {
        // Q6_K. Each half of a block has 64 bytes of low nibbles, and each group of 16 values a signed scale.
        const u8* block = row + 210 * index;
        const Bytes low = read_bytes<2>(block + at / 128 * 64 + at % 64).bits<4>(at / 64 % 2 * 4);
        const Bytes codes = low | bit_pairs<2>(block + 128, at).bits<2, 4>(0);
        x = codes.values(32, read_f16(block + 208) * float(read<signed char>(block + 192 + at / 16)));
    }
    return x;
}
