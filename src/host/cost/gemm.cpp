// The time of our GEMM. It has three bounds: the busiest SM, DRAM, and the GPU's power.
#include "host/cost/gemm.h"

#include <algorithm>

namespace freenorm::detail {
namespace {

class GemmEstimate {
 public:
  GemmEstimate(const ProductShape& shape, const EpilogueWork& epilogue, const GemmConfig& config,
               const CostModel& model)
      : shape_(shape),
        epilogue_(epilogue),
        tile_(config.tile),
        schedule_(config.schedule),
        model_(model),
        fitted_(model.parameters),
        k_blocks_(real(ceil_div<std::int64_t>(shape.k, kBlockK))),
        down_(ceil_div(schedule_.row_tiles, schedule_.wave_height)),
        across_(ceil_div(schedule_.column_tiles, schedule_.wave_width)) {}

  [[nodiscard]] double time() const {
    const Finish finish = finish_time();
    return start_time() + waves_time(finish) + finish.hold + finish.steps;
  }

 private:
  // A warp's time for its part of a tile's epilogue. The tensor cores wait for all of `hold`.
  struct Finish {
    double hold = 0;
    double steps = 0;
  };

  [[nodiscard]] bool has_whole_rows() const { return epilogue_.exchange_rounds > 0; }
  [[nodiscard]] bool has_bare_pre_norm() const {
    return epilogue_.measure > 0 && epilogue_.steps == 0;
  }

  [[nodiscard]] double start_time() const {
    const bool forms_groups = schedule_.group_size() > schedule_.cluster_size;
    return fitted_.gemm_launch +
           (schedule_.cluster_size > 1 ? fitted_.clustered_cta * schedule_.ctas() : 0) +
           (forms_groups ? fitted_.form_groups : 0) +
           fitted_.cold_panels * (epilogue_.hold + epilogue_.steps);
  }

  [[nodiscard]] double waves_time(Finish finish) const {
    const auto with_dram = [&](double dram, double delaying) {
      return overlapped(busiest_sm_time(finish) + fitted_.dram_exposed * delaying, dram,
                        time_at_power_limit());
    };
    const double first = model_.dram_time(first_bytes());
    const double all = model_.dram_time(first_bytes() + repeated_bytes());
    // A sustained load lowers the SMs' clock, and DRAM keeps its own. So reading an operand again
    // costs less than bursts show, and the shares below are not fitted.
    if (has_whole_rows()) {  // Such a wave reads only the weights again.
      constexpr double kDelayingShare = 0.25;
      return with_dram(all, first + kDelayingShare * (all - first));
    }
    if (has_bare_pre_norm()) {  // Measuring x hides most of it, until DRAM is nearly full.
      constexpr double kExposedShare = 0.125;
      constexpr double kNearlyFull = 0.8;
      const double exposed = first + kExposedShare * (all - first);
      return std::max(with_dram(exposed, exposed), all / kNearlyFull);
    }
    return with_dram(all, all);
  }

  [[nodiscard]] double output_straddling() const {
    return model_.straddling(
        shape_.n, tile_.is_ping_pong ? fitted_.ping_pong_straddling : fitted_.epilogue_straddling);
  }

  [[nodiscard]] Finish finish_time() const {
    // A warp waits for what it loads, so a load counts as two stores.
    const double step_bytes = epilogue_.stored_bytes + 2 * epilogue_.loaded_bytes;
    const double moves = output_straddling() * fitted_.stored_byte * step_bytes;
    const double hold = fitted_.hold + epilogue_.hold +
                        output_straddling() * fitted_.pipeline_byte * epilogue_.pipeline_bytes;
    if (tile_.is_ping_pong) {
      const int panels = tile_.own_row_blocks() * tile_.panels();
      return {.steps = panels * (fitted_.ping_pong_store * (hold + moves) +
                                 fitted_.ping_pong_activation * epilogue_.steps)};
    }
    const double panels =
        tile_.panels() * (1 + fitted_.contention * (tile_.consumer_warpgroups() - 1));
    const int peers = schedule_.column_tiles > 1 ? schedule_.column_tiles : 0;
    return {.hold = panels * hold + (across_ > 1 ? fitted_.new_columns : 0) +
                    fitted_.exchange_peer * epilogue_.exchange_rounds * peers,
            .steps = panels * (epilogue_.steps + moves) +
                     fitted_.exchange * epilogue_.exchange_rounds * ceil_div(peers, 8)};
  }

  // L2's time for one K-block of every CTA. A cluster reads its shared operand once.
  [[nodiscard]] double l2_time(int stack_height, int cluster_size) const {
    const double lines =
        tile_.rows * model_.straddling(shape_.k) * stack_height / cluster_size +
        tile_.columns * model_.straddling(shape_.weight_row_length()) / stack_height;
    return fitted_.l2_line * lines * schedule_.ctas() / model_.device.hardware.sms;
  }

  [[nodiscard]] double k_block_mmas() const {
    return mma_time(tile_.rows * tile_.columns * kBlockK);
  }

  // Where L2 keeps up, lone CTAs are as fast as pairs under a sustained load, and faster beside a
  // kernel that holds SMs. Bursts on an idle GPU show neither. So such a schedule is priced like
  // its twin with pairs, and wins by its cheaper launch. It does not hold for transposed weights.
  [[nodiscard]] bool is_as_fast_as_pairs() const {
    constexpr int kFewestWaves = 4;
    const bool has_twin =
        schedule_.cluster_size == 1 && 2 * schedule_.group_size() <= model_.device.most_peers;
    return has_twin && (has_whole_rows() || has_bare_pre_norm()) && !shape_.weight_transposed &&
           down_ * across_ >= kFewestWaves && l2_time(1, 1) < k_block_mmas();
  }

  [[nodiscard]] double k_block_time(int stack_height, int cluster_size) const {
    return overlapped(k_block_mmas() * (tile_.is_ping_pong ? fitted_.ping_pong_mma : 1),
                      fitted_.sm_line * (tile_.rows + tile_.columns),
                      l2_time(stack_height, cluster_size)) +
           (stack_height > 1 ? fitted_.pair_k_block : 0);
  }

  // The time to multiply a tile, and to finish the one before it.
  [[nodiscard]] double tile_time(double k_block, double measure, Finish previous) const {
    if (tile_.is_ping_pong) {
      const double multiply = k_blocks_ * k_block;
      return overlapped(multiply, (multiply + previous.steps) / 2);
    }
    const double tensor_cores = k_blocks_ * k_block + fitted_.exposed_steps * previous.steps;
    const double warp = k_blocks_ * (fitted_.k_block_issue + measure) + previous.steps;
    return previous.hold + (measure > 0 ? fitted_.conclude : 0) + overlapped(tensor_cores, warp);
  }

  // The busiest SM has a tile in every wave, and measures whenever the wave has moved down.
  [[nodiscard]] double busiest_sm_time(Finish finish) const {
    const double k_block = is_as_fast_as_pairs()
                               ? k_block_time(2, 2)
                               : k_block_time(schedule_.stack_height(), schedule_.cluster_size);
    return tile_time(k_block, epilogue_.measure, {}) +
           (down_ - 1) * tile_time(k_block, epilogue_.measure, finish) +
           down_ * (across_ - 1) * tile_time(k_block, 0, finish);
  }

  [[nodiscard]] double row_bytes() const { return kOperandBytes * real(shape_.k); }
  [[nodiscard]] double element_bytes() const {
    return output_straddling() *
           (epilogue_.stored_bytes + epilogue_.loaded_bytes + epilogue_.pipeline_bytes);
  }

  // What DRAM moves on any schedule.
  [[nodiscard]] double first_bytes() const {
    return real(shape_.m + shape_.n) * row_bytes() + shape_.elements() * element_bytes();
  }

  // Each step across reads x again, and each step down the weights.
  [[nodiscard]] double repeated_bytes() const {
    const double m = real(shape_.m);
    const double n = real(shape_.n);
    const double wave_rows = std::min(m, real(schedule_.wave_height) * tile_.rows);
    const auto misses = [&](double times, double columns_between) {
      const double bytes_between = (wave_rows + columns_between) * row_bytes() +
                                   wave_rows * columns_between * element_bytes();
      return (times - 1) * model_.miss_rate(bytes_between);
    };
    return (m * misses(across_, n / across_) + n * misses(down_, n)) * row_bytes();
  }

  // At the power limit, an idle SM lets the others run faster. So only the total work counts.
  [[nodiscard]] double time_at_power_limit() const {
    const double mmas = mma_time(shape_.elements() * real(shape_.k));
    const double measures = real(schedule_.row_tiles) * schedule_.wave_width * k_blocks_;
    return (fitted_.mma_power * mmas + fitted_.measure_power * measures * epilogue_.measure) /
           model_.device.hardware.sms;
  }

  const ProductShape& shape_;
  const EpilogueWork& epilogue_;
  TileShape tile_;
  const TileSchedule& schedule_;
  const CostModel& model_;
  const CostParameters& fitted_;
  double k_blocks_;
  double down_;    // The steps that the wave takes down the output.
  double across_;  // The steps that it takes across.
};

}  // namespace

double activation_time(Activation activation, const CostParameters& parameters) {
  switch (activation) {
    case Activation::kNone:
      return 0;
    case Activation::kGelu:
      return parameters.activate + parameters.erf;
    case Activation::kGeluTanh:
    case Activation::kSilu:
      return parameters.activate + parameters.sigmoid;
    case Activation::kRelu:
    case Activation::kRelu2:
    case Activation::kLeakyRelu:
    case Activation::kHardswish:
      break;
  }
  return parameters.activate;
}

double gemm_time(const ProductShape& shape, const EpilogueWork& epilogue, const GemmConfig& config,
                 const CostModel& model) {
  return GemmEstimate(shape, epilogue, config, model).time();
}

}  // namespace freenorm::detail
