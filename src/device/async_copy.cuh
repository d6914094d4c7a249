// One thread's asynchronous copies into shared memory. Ampere and later.
//
// CuTe's and CUDA's wrappers of these instructions do not tell the compiler that memory changes.
// They rely on a barrier for that, and a thread that reads only its own copies has none.
#pragma once

#include "device/portable.h"

namespace freenorm::detail {

// Copies 16 bytes if `copies` is set. Otherwise it writes zeros and reads nothing. Where a second
// copy takes the other half of the same 32-byte sector, going `kThroughL1` spares L2 from sending
// it twice.
template <bool kThroughL1>
FREENORM_DEVICE void cp_async_zfill(uint4& destination, const uint4* source, bool copies) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(&destination));
  const int bytes = copies ? 16 : 0;
  if constexpr (kThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(bytes)
                 : "memory");
  }
}

// Copies the first `bytes` of an aligned word, and writes zeros for the rest, which it does not
// read.
template <class Word>
  requires(sizeof(Word) == 4)
FREENORM_DEVICE void cp_async_prefix(Word& destination, const void* source, int bytes) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(&destination));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}

FREENORM_DEVICE void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

FREENORM_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Ends a group of copies, which may be empty.
FREENORM_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` groups.
template <int kPending>
FREENORM_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace freenorm::detail
