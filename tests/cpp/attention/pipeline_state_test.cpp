// A model of the round-robin pipeline, in which consumers run at any speed and copies land in any
// order.
#include "hopper/pipeline_state.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

namespace freenorm::detail {
namespace {

struct ModelBarrier {
  std::uint32_t completed_phases = 0;

  [[nodiscard]] bool passes(std::uint32_t phase) const { return completed_phases % 2 != phase; }
};

template <std::uint32_t kStages, std::uint32_t kMaxStride>
class ModelPipeline {
 public:
  // Whether every count reaches its consumer in round-robin order, and stays until it is released.
  static bool delivers(std::uint32_t consumers, unsigned seed) {
    constexpr std::uint32_t kCounts = 200;
    std::mt19937 random(seed);
    std::vector<unsigned> speeds(consumers + kStages + 1);
    for (unsigned& speed : speeds) {
      speed = 1U << random() % 6;
    }
    std::discrete_distribution<std::uint32_t> pick(speeds.begin(), speeds.end());
    ModelPipeline pipeline(consumers);
    for (int event = 0; event < 1000000 && pipeline.is_sound_ && pipeline.produced_ < kCounts;
         ++event) {
      if (const std::uint32_t actor = pick(random); actor < consumers) {
        pipeline.consume(pipeline.consumers_[actor]);
      } else if (actor < consumers + kStages) {
        pipeline.land(pipeline.stages_.at(actor - consumers));
      } else {
        pipeline.produce();
      }
    }
    return pipeline.is_sound_ && pipeline.produced_ == kCounts;
  }

 private:
  using Position = PipelineState<kStages, kMaxStride>;

  enum class State : std::uint8_t { kFree, kInFlight, kLanded };

  struct Stage {
    ModelBarrier empty;
    State state = State::kFree;
    std::uint32_t count = 0;
  };

  struct Consumer {
    std::uint32_t count;
    bool is_reading = false;
  };

  explicit ModelPipeline(std::uint32_t consumers) {
    for (std::uint32_t count = 0; count < consumers; ++count) {
      consumers_.push_back({count});
    }
  }

  void produce() {
    Stage& stage = stages_.at(Position::stage_of(produced_));
    if (stage.empty.passes(Position::empty_phase(produced_))) {
      is_sound_ = stage.state == State::kFree;
      stage.state = State::kInFlight;
      stage.count = produced_++;
    }
  }

  void land(Stage& stage) {
    if (stage.state == State::kInFlight) {
      ++full_.at(Position::full_barrier_of(stage.count)).completed_phases;
      stage.state = State::kLanded;
    }
  }

  void consume(Consumer& consumer) {
    const std::uint32_t count = consumer.count;
    Stage& stage = stages_.at(Position::stage_of(count));
    if (consumer.is_reading) {
      stage.state = State::kFree;
      ++stage.empty.completed_phases;
      consumer = {count + static_cast<std::uint32_t>(consumers_.size())};
    } else if (full_.at(Position::full_barrier_of(count)).passes(Position::full_phase(count))) {
      is_sound_ = stage.state == State::kLanded && stage.count == count;
      consumer.is_reading = true;
    }
  }

  std::array<Stage, kStages> stages_{};
  std::array<ModelBarrier, Position::kFullBarriers> full_{};
  std::vector<Consumer> consumers_;
  std::uint32_t produced_ = 0;
  bool is_sound_ = true;
};

template <std::uint32_t kStages, std::uint32_t kMaxStride>
int failures(std::uint32_t consumers = kMaxStride) {
  int count = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    count += ModelPipeline<kStages, kMaxStride>::delivers(consumers, seed) ? 0 : 1;
  }
  return count;
}

TEST(PipelineState, EachReachesItsConsumerInAnyInterleaving) {
  EXPECT_EQ((failures<1, 1>()), 0);
  EXPECT_EQ((failures<3, 1>()), 0);
  EXPECT_EQ((failures<2, 2>()), 0);
  EXPECT_EQ((failures<2, 6>()), 0);
  EXPECT_EQ((failures<4, 3>()), 0);
  EXPECT_EQ((failures<5, 3>()), 0);
  EXPECT_EQ((failures<6, 2>()), 0);
}

TEST(PipelineState, ALongerStrideThanStatedMistakesAnEarlierPhase) {
  EXPECT_GT((failures<4, 0>(3)), 0);
  EXPECT_GT((failures<3, 1>(3)), 0);
}

}  // namespace
}  // namespace freenorm::detail
