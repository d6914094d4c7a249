// Predicated stores to a global address. Given an `if`, the compiler would move the address
// arithmetic under the condition, and branch around both.
#pragma once

#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

FREENORM_DEVICE void store_if(bool condition, std::uint64_t address, uint4 bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          static_cast<int>(condition)),
      "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

FREENORM_DEVICE void store_if(bool condition, std::uint64_t address, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(address), "f"(pair.x), "f"(pair.y));
}

// Adds eight values to those in memory.
FREENORM_DEVICE void add_bf16_if(bool condition, std::uint64_t address, uint4 bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
      " @p red.global.add.noftz.v4.bf16x2 [%1], {%2, %3, %4, %5}; }" ::"r"(
          static_cast<int>(condition)),
      "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

}  // namespace freenorm::detail
