// The weight format of 4-bit codes: level = base + step * code, where a group's low byte is its step and its high byte
// its base. weights.cuh says what a format defines.
#pragma once

// A 4-bit code read as an fp16 subnormal is code / 2^24, so one multiply-add gives level / 2^13.
constexpr bool SUBNORMAL_CODES = DTYPE != BFLOAT16;
constexpr float LEVEL_UNIT = SUBNORMAL_CODES ? 8192 : 1;

DEVICE u32 four_levels(u32 eight, int i, u32 group) {
  u32 codes = permute(eight & 0x0f0f0f0f, eight >> 4 & 0x0f0f0f0f, i ? 0x7362 : 0x5140);
  return (codes * (group & 0xff) + permute(group ^ 0x8000, 0, 0x1111)) ^ 0x80808080;  // no byte carries
}

DEVICE Pair level_pair(const uint4& stored, int i, u32 group) {
  u32 eight = word(stored, i / 4);
  if (!SUBNORMAL_CODES) return from_int8(four_levels(eight, i / 2 % 2, group), i % 2);
  u32 step = fma_half(fma_half(permute(group, 0x64, 0x4040), 0x3c003c00, 0xe400e400), 0x68006800, 0x80008000);
  u32 base = fma_half(permute(group ^ 0x8000, 0x64, 0x4141), 0x08000800, 0xb080b080);
  u32 codes = permute(eight & 0x0f0f0f0f, eight >> 4 & 0x0f0f0f0f, 0x8480 + 0x0101 * (i % 4));
  return from_stored(fma_half(codes, step, base));
}

// A mask picks two codes that are 16 bits apart, with no shuffling of bytes.
#if DTYPE != FLOAT32
#define OWN_FRAGMENTS 1

DEVICE u32 converted_group(u32 stored) {
  if (ROWS != UNROUNDED) return stored ^ 0x8000;
  const u32 step_and_base = from_int8(stored, 0);
  return SUBNORMAL_CODES ? fma_half(step_and_base, 0x08006800, 0x80008000) : step_and_base;  // times 2^11 and 2^-13
}

DEVICE uint2 own_fragment(const uint4& stored, int step, u32 group) {
  auto four_bytes = [=](u32 codes) {
    return ((codes & 0x0f0f0f0f) * (group & 0xff) + permute(group, 0, 0x1111)) ^ 0x80808080;  // no byte carries
  };
  auto two_bfloats = [=](u32 codes) {
    const u32 exact = fma_bfloat((codes & 0x000f000f) | 0x43004300, 0x3f803f80, 0xc300c300);  // (128 + code) - 128
    return fma_bfloat(exact, both<0>(group), both<1>(group));
  };
  if (ROWS != UNROUNDED) return {four_bytes(word(stored, step)), four_bytes(word(stored, step) >> 4)};
  const u32 codes = word(stored, step / 2) >> step % 2 * 8, size = both<0>(group), base = both<1>(group);
  if (!SUBNORMAL_CODES) return {two_bfloats(codes), two_bfloats(codes >> 4)};
  const u32 sixteenth = fma_half(size, 0x2c002c00, 0x80008000);
  return {fma_half(codes & 0x000f000f, size, base), fma_half(codes & 0x00f000f0, sixteenth, base)};
}
#endif
