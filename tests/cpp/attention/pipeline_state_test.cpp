// A model of the dealt ring, in which consumers run at any pace and copies land in any order.
#include "hopper/pipeline_state.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

namespace freenorm::detail {
namespace {

struct ModelBarrier {
  std::uint32_t completed_phases = 0;

  [[nodiscard]] bool passes(std::uint32_t parity) const { return completed_phases % 2 != parity; }
};

template <std::uint32_t kStages, std::uint32_t kMaxStride>
class ModelRing {
 public:
  // Whether turns dealt to the consumers in rotation all reach them, and stay until released.
  static bool delivers(std::uint32_t consumers, unsigned seed) {
    constexpr std::uint32_t kTurns = 200;
    std::mt19937 random(seed);
    std::vector<unsigned> paces(consumers + kStages + 1);
    for (unsigned& pace : paces) {
      pace = 1U << random() % 6;
    }
    std::discrete_distribution<std::uint32_t> pick(paces.begin(), paces.end());
    ModelRing ring(consumers);
    for (int step = 0; step < 1000000 && ring.is_sound_ && ring.produced_ < kTurns; ++step) {
      if (const std::uint32_t actor = pick(random); actor < consumers) {
        ring.consume(ring.consumers_[actor]);
      } else if (actor < consumers + kStages) {
        ring.land(ring.stages_.at(actor - consumers));
      } else {
        ring.produce();
      }
    }
    return ring.is_sound_ && ring.produced_ == kTurns;
  }

 private:
  using Turn = Turns<kStages, kMaxStride>;

  enum class State : std::uint8_t { kFree, kInFlight, kLanded };

  struct Stage {
    ModelBarrier empty;
    State state = State::kFree;
    std::uint32_t turn = 0;
  };

  struct Consumer {
    std::uint32_t turn;
    bool is_reading = false;
  };

  explicit ModelRing(std::uint32_t consumers) {
    for (std::uint32_t turn = 0; turn < consumers; ++turn) {
      consumers_.push_back({turn});
    }
  }

  void produce() {
    Stage& stage = stages_.at(Turn::stage_of(produced_));
    if (stage.empty.passes(Turn::empty_parity(produced_))) {
      is_sound_ = stage.state == State::kFree;
      stage.state = State::kInFlight;
      stage.turn = produced_++;
    }
  }

  void land(Stage& stage) {
    if (stage.state == State::kInFlight) {
      ++full_.at(Turn::signal_of(stage.turn)).completed_phases;
      stage.state = State::kLanded;
    }
  }

  void consume(Consumer& consumer) {
    const std::uint32_t turn = consumer.turn;
    Stage& stage = stages_.at(Turn::stage_of(turn));
    if (consumer.is_reading) {
      stage.state = State::kFree;
      ++stage.empty.completed_phases;
      consumer = {turn + static_cast<std::uint32_t>(consumers_.size())};
    } else if (full_.at(Turn::signal_of(turn)).passes(Turn::full_parity(turn))) {
      is_sound_ = stage.state == State::kLanded && stage.turn == turn;
      consumer.is_reading = true;
    }
  }

  std::array<Stage, kStages> stages_{};
  std::array<ModelBarrier, Turn::kSignals> full_{};
  std::vector<Consumer> consumers_;
  std::uint32_t produced_ = 0;
  bool is_sound_ = true;
};

template <std::uint32_t kStages, std::uint32_t kMaxStride>
int failures(std::uint32_t consumers = kMaxStride) {
  int count = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    count += ModelRing<kStages, kMaxStride>::delivers(consumers, seed) ? 0 : 1;
  }
  return count;
}

TEST(Turns, EachReachesItsConsumerInAnyInterleaving) {
  EXPECT_EQ((failures<1, 1>()), 0);
  EXPECT_EQ((failures<3, 1>()), 0);
  EXPECT_EQ((failures<2, 2>()), 0);
  EXPECT_EQ((failures<2, 6>()), 0);
  EXPECT_EQ((failures<4, 3>()), 0);
  EXPECT_EQ((failures<5, 3>()), 0);
  EXPECT_EQ((failures<6, 2>()), 0);
}

TEST(Turns, ALongerStrideThanStatedMistakesAnEarlierLap) {
  EXPECT_GT((failures<4, 0>(3)), 0);
  EXPECT_GT((failures<3, 1>(3)), 0);
}

}  // namespace
}  // namespace freenorm::detail
