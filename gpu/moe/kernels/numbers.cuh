// BF16 and FP8 (E4M3), eight channels at a time. Every rounding is to nearest, ties to even.
#pragma once

#include "call.cuh"

namespace halyard::moe {

constexpr float FP8_LARGEST = 448;
// Channels that are all smaller are scaled as if one were this large, which keeps the scale finite.
constexpr float LEAST_PEAK = 1e-4f;
constexpr u32 VECTORS_PER_SCALE = CHANNELS_PER_SCALE / CHANNELS_PER_VECTOR;

HALYARD_INLINE u32 to_bf16_pair(float low, float high) {
#ifdef __CUDACC__
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto one = [](float value) {
        const u32 bits = bit_cast<u32>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return one(low) | one(high) << 16;
#endif
}

// What is too large becomes the largest.
HALYARD_INLINE u32 to_fp8_pair(float low, float high) {
#if defined __CUDA_ARCH__ && __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto one = [](float value) -> u32 {
        if (value != value) return 0x7f;
        const float size = fminf(fabsf(value), FP8_LARGEST);
        const u32 sign = bit_cast<u32>(value) >> 24 & 0x80, bits = bit_cast<u32>(size);
        // Subnormals step by 2^-9, as floats near 2^14 do, so an addition rounds them.
        if (size < 0x1p-6f) return sign | (bit_cast<u32>(size + 0x1p14f) & 0xf);
        return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
    };
    return one(low) | one(high) << 8;
#endif
}

struct Channels {
    float values[CHANNELS_PER_VECTOR];

    static HALYARD_INLINE Channels of(Vector bf16) {
        const u32 pairs[] = {bf16.x, bf16.y, bf16.z, bf16.w};
        Channels channels;
        MOE_UNROLLED for (u32 i = 0; i < CHANNELS_PER_VECTOR; i++)
            channels.values[i] = bit_cast<float>(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
        return channels;
    }

    HALYARD_INLINE void add(const Channels &other, float weight) {
        MOE_UNROLLED for (u32 i = 0; i < CHANNELS_PER_VECTOR; i++) values[i] += other.values[i] * weight;
    }

    HALYARD_INLINE Vector to_bf16() const {
        const auto pair = [&](u32 i) { return to_bf16_pair(values[i], values[i + 1]); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }

    HALYARD_INLINE HalfVector to_fp8(float factor) const {
        const auto pair = [&](u32 i) { return to_fp8_pair(values[i] * factor, values[i + 1] * factor); };
        return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
};

// A team is the lanes that hold the channels of one scale.
constexpr u32 TEAM = LANES < 8 ? LANES : 8, VECTORS_PER_LANE = VECTORS_PER_SCALE / TEAM;
using LaneShare = Vector[VECTORS_PER_LANE];

// The greater size of each half of two pairs.
HALYARD_INLINE u32 larger_pair(u32 one, u32 other) {
#ifdef __CUDACC__
    asm("{.reg .b32 a, b; abs.bf16x2 a, %0; abs.bf16x2 b, %1; max.bf16x2 %0, a, b;}" : "+r"(one) : "r"(other));
    return one;
#else
    const auto larger = [](u32 a, u32 b) { return fmaxf(fabsf(bit_cast<float>(a)), fabsf(bit_cast<float>(b))); };
    return to_bf16_pair(larger(one << 16, other << 16), larger(one & 0xffff0000, other & 0xffff0000));
#endif
}

// The greatest size among a team's channels. All of a warp call it.
HALYARD_INLINE float team_peak(const LaneShare &own) {
    u32 pair = 0;
    MOE_UNROLLED for (const Vector &vector : own)
        pair = larger_pair(pair, larger_pair(larger_pair(vector.x, vector.y), larger_pair(vector.z, vector.w)));
#ifdef __CUDACC__
    MOE_UNROLLED for (u32 step = 1; step < TEAM; step *= 2) pair = larger_pair(pair, __shfl_xor_sync(~0u, pair, step));
#endif
    return fmaxf(fmaxf(bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000)), LEAST_PEAK);
}

// Channels are multiplied by `factor` before the cast, and by `scale` to undo that.
struct Scaling {
    float factor, scale;

    static HALYARD_INLINE Scaling of(float peak, u32 format) {
        const float scale = peak * (1 / FP8_LARGEST);
        // PyTorch takes `448 / peak` in these two steps, and the last bit decides ties in the cast.
        if (format == FP8) return {(1 / peak) * FP8_LARGEST, scale};
        const u32 exponent = least((bit_cast<u32>(scale) + 0x7fffff) >> 23, 253);
        return {bit_cast<float>((254 - exponent) << 23), bit_cast<float>(exponent << 23)};
    }
};

} // namespace halyard::moe
