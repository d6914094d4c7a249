// The memory and the message format through which CTAs exchange row statistics.
#pragma once

#include <cstdint>
#include <cstring>

#include "device/portable.h"

namespace freenorm::detail {

// How the mailboxes are reached. It is a whole word, which kernels test in fewer instructions than
// a byte.
// NOLINTNEXTLINE(performance-enum-size)
enum class Transport : std::uint32_t {
  kNone,     // One CTA has the whole row.
  kCluster,  // Mailboxes are in the shared memory of a cluster's CTAs.
  kGlobal,   // Mailboxes are in global memory, and the scheduler forms the peer groups.
};

struct ExchangeParams {
  Transport transport;
  // The columns of a whole row. Every CTA but the row's last has a whole tile of them.
  int columns;
  void* mailboxes;  // One mailbox for each seat, if the transport is kGlobal.
};

// Two floats, written and read as one atomic word. A tag takes the lowest bit of the second, so a
// message announces itself: it needs no fence or flag, and no data can pass for "not yet sent".
using Message = std::uint64_t;

// Rounds alternate between a row's two slots, and each slot's tag flips with every use, starting
// from zeroed memory. Nothing is acknowledged: a CTA sends round r + 2 only after it has received
// round r + 1, which each peer sent only after reading round r.
inline constexpr int kMailboxSlots = 2;

FREENORM_HOST_DEVICE constexpr std::uint32_t slot_of(std::uint32_t round) {
  return round % kMailboxSlots;
}

FREENORM_HOST_DEVICE constexpr std::uint32_t tag_of(std::uint32_t round) {
  return (round / kMailboxSlots + 1) % 2;
}

struct Payload {
  float first;
  float second;
};

inline constexpr int kTagBit = 32;

FREENORM_HOST_DEVICE Message seal(Payload payload, std::uint32_t round) {
  Message bits = 0;
  std::memcpy(&bits, &payload, sizeof bits);
  return (bits & ~(Message{1} << kTagBit)) | Message{tag_of(round)} << kTagBit;
}

// Removes the tag of `round`. The tag of the slot's previous use stays, and marks the payload as
// stale.
FREENORM_HOST_DEVICE Payload unseal(Message message, std::uint32_t round) {
  message ^= Message{tag_of(round)} << kTagBit;
  Payload payload{};
  std::memcpy(&payload, &message, sizeof payload);
  return payload;
}

template <int kCount>
FREENORM_HOST_DEVICE bool any_is_stale(const Payload (&unsealed)[kCount]) {
  std::uint32_t tags = 0;
  for (const Payload& payload : unsealed) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &payload.second, sizeof bits);
    tags |= bits;
  }
  return (tags & 1) != 0;
}

// A CTA writes only its own mailbox, and reads those of all the CTAs that share its rows.
template <int kRows>
struct Mailbox {
  Message slots[kMailboxSlots][kRows];
};

constexpr int mailbox_bytes(int rows) { return kMailboxSlots * rows * int{sizeof(Message)}; }

}  // namespace freenorm::detail
