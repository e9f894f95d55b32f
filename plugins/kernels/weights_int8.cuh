// The weight format whose levels are stored as they are, in INT8. weights.cuh says what a format defines.
#pragma once

constexpr float LEVEL_UNIT = 1;

DEVICE Pair level_pair(const uint4& stored, int i, u32 group) { return from_int8(word(stored, i / 2), i % 2); }
