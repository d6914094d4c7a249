// The message format and the protocol of the row exchange.
#include "norm/mailbox.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>

namespace freenorm::detail {
namespace {

bool is_from(Message message, std::uint32_t round) {
  return !any_is_stale({unseal(message, round)});
}

TEST(Message, OneStaleMessageSpoilsABatch) {
  const Payload fresh = unseal(seal({1, 2}, 2), 2);
  const Payload stale = unseal(seal({1, 2}, 0), 2);
  EXPECT_FALSE(any_is_stale({fresh, fresh, fresh}));
  EXPECT_TRUE(any_is_stale({fresh, stale, fresh}));
  EXPECT_TRUE(any_is_stale({stale, stale}));
}

TEST(Message, ZeroedMemoryIsNotAMessage) {
  EXPECT_FALSE(is_from(0, 0));
  EXPECT_FALSE(is_from(0, 1));
}

TEST(Message, NoPayloadPassesForAnotherRound) {
  for (const std::uint32_t bits : {0U, 1U, 0x7F800000U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    const auto value = std::bit_cast<float>(bits);
    for (const std::uint32_t round : {0U, 1U, 2U, 3U, 0xFFFFFFFFU}) {
      EXPECT_TRUE(is_from(seal({value, value}, round), round));
      EXPECT_FALSE(is_from(seal({value, value}, round), round + kMailboxSlots));
    }
  }
}

TEST(Message, LosesOnlyTheLastBitOfTheSecondValue) {
  for (const std::uint32_t round : {0U, 2U}) {
    const Payload payload = unseal(seal({0.1F, 0.3F}, round), round);
    EXPECT_EQ(payload.first, 0.1F);
    EXPECT_FLOAT_EQ(payload.second, 0.3F);
    EXPECT_TRUE(std::isinf(unseal(seal({0, INFINITY}, round), round).second));
    EXPECT_TRUE(std::isnan(unseal(seal({0, NAN}, round), round).second));
  }
}

// Each peer sends, reads every mailbox in turn, and starts the next round. Some run far faster.
TEST(Mailbox, NoInterleavingLosesOrConfusesARound) {
  constexpr int kPeers = 4;
  constexpr int kToSend = -1;
  struct Peer {
    Mailbox<1> mailbox = {};
    std::uint32_t round = 0;
    int reading = kToSend;
  };
  std::array<Peer, kPeers> peers;
  std::mt19937 random(0);
  std::discrete_distribution pick{1.0, 3.0, 10.0, 30.0};
  for (int step = 0; step < 200000; ++step) {
    Peer& peer = peers.at(pick(random));
    const auto round = static_cast<float>(peer.round);
    if (peer.reading == kToSend) {
      peer.mailbox.slots[slot_of(peer.round)][0] = seal({round, 0}, peer.round);
      peer.reading = 0;
      continue;
    }
    const Message message = peers.at(peer.reading).mailbox.slots[slot_of(peer.round)][0];
    if (is_from(message, peer.round)) {
      ASSERT_EQ(unseal(message, peer.round).first, round);
      if (++peer.reading == kPeers) {
        ++peer.round;
        peer.reading = kToSend;
      }
    }
  }
  EXPECT_GT(peers[0].round, 500);
}

}  // namespace
}  // namespace freenorm::detail
