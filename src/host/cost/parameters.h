// The fitted parameters of the cost model. benchmarks/costs/fit.py writes their values.
//
// The range after each is where the fit may put it. To add a parameter, add a line of that form.
// Times are in cycles of the SM's clock.
#pragma once

namespace freenorm::detail {

// clang-format off
struct CostParameters {
  // What several kernels share.

  // The time of our GEMM, or of a streaming kernel, with no work.
  double launch = 4610;  // [2000, 8000]
  // The share of its peak rate that DRAM reaches.
  double dram_efficiency = 0.94;  // [0.7, 1]
  // Half of the second reads miss, once this share of L2's size has passed through it.
  double l2_share = 0.422;  // [0.2, 2]
  // The relative cost of rows that start within a line: on a sector, or not even on that.
  double on_sector = 1.68;  // [1, 2.5]
  double off_sector = 2.57;  // [1.2, 4]
  // An SM's time to take in one line of an operand.
  double sm_line = 1.33;  // [0.5, 4]

  // The mainloop of our GEMM.

  // What each CTA adds to a launch in clusters.
  double clustered_cta = 17.5;  // [3, 60]
  // The time for several clusters to form a peer group.
  double form_groups = 7430;  // [2000, 18000]
  // A warp's time to start a K-block.
  double k_block_issue = 312;  // [100, 800]
  // What two CTAs that share their weights wait for each other, in every K-block.
  double pair_k_block = 45.2;  // [5, 300]
  // L2's time to give every SM one line.
  double l2_line = 2.11;  // [0.5, 8]
  // The MMAs' time at the power limit, over that at their peak rate.
  double mma_power = 1.04;  // [0.7, 1.6]
  // The share of a warp's time to measure x that counts at the power limit too.
  double measure_power = 0.2;  // [0.03, 1]
  // The share of DRAM's time by which it delays an SM that has other work.
  double dram_exposed = 0.268;  // [0.05, 1]

  // The epilogues of our GEMM.

  // How much longer a warp takes for each other warpgroup.
  double contention = 0.272;  // [0.05, 1]
  // The share of the epilogue steps' time that the tensor cores wait.
  double exposed_steps = 0.4;  // [0.05, 1]
  // The share that an epilogue bears of the further cost of rows that start within a line.
  double epilogue_straddling = 0.174;  // [0.02, 1]
  // Cold code makes an epilogue's first run longer by its arithmetic on this many panels.
  double cold_panels = 1.43;  // [0.2, 4]
  // The time to poll the mailboxes of eight peers.
  double exchange = 762;  // [100, 2500]
  // A warp's time to measure a K-block, for each norm.
  double measure_rms = 461;  // [150, 1200]
  double measure_layer = 812;  // [150, 1200]

  // A lone warp's work on one panel.

  // The time of any hold.
  double hold = 161;  // [50, 800]
  // The time for one byte of each element: to store it, or to have it go through the pipeline.
  double stored_byte = 189;  // [30, 600]
  double pipeline_byte = 75.5;  // [15, 300]
  // The time to apply a vector with a value for each column, or to sum each column.
  double column_terms = 212;  // [30, 800]
  // The time for the sums over each row that a norm or its backward pass needs.
  double row_sums = 400;  // [100, 1500]
  // The time of any activation or gate, and what a sigmoid or an erf adds to it.
  double activate = 484;  // [50, 1500]
  double sigmoid = 353;  // [50, 2000]
  double erf = 498;  // [50, 2000]
  // The time of a derivative over that of its activation.
  double derivative = 0.962;  // [0.8, 3]

  // The ping-pong schedule.

  // Its times over those above: for the MMAs, to hold and store a panel, and to activate one.
  double ping_pong_mma = 0.962;  // [0.8, 1.5]
  double ping_pong_store = 0.684;  // [0.3, 3]
  double ping_pong_activation = 0.565;  // [0.2, 2]

  // cuBLASLt.

  // The time of a product with no work.
  double cublas_launch = 3120;  // [1500, 6000]
  // The MMAs' time over that at their peak rate, and how that grows with the logarithm of the time.
  double cublas_mma = 1.16;  // [0.9, 1.6]
  double cublas_throttling = 0.0164;  // [0.003, 0.1]
  // The share that it bears of the further cost of rows that start within a line.
  double cublas_straddling = 0.579;  // [0.2, 1.5]
  // The latency for each term of a sum, and its limit, at which K is split instead.
  double cublas_term = 5.64;  // [1, 12]
  double cublas_split_k = 10800;  // [3000, 25000]
  // An SM's time for a byte of the output, and for a byte of a matrix that is added to it.
  double cublas_stored_byte = 0.0538;  // [0.01, 0.2]
  double cublas_added_byte = 0.217;  // [0.02, 0.8]

  // The streaming kernels.

  // An SM's time to move one line.
  double pass_line = 9.08;  // [2, 16]
  // What the norm of an fp32 product adds to a launch, going forward and going backward.
  double forward_pass_start = 498;  // [200, 5000]
  double backward_pass_start = 3570;  // [1000, 10000]
  // The latency for each part of the column sums that are added up.
  double part_latency = 2.38;  // [0.5, 20]
  // How many times as long the fold takes for a transposed weight.
  double fold_transposed = 2.81;  // [1, 5]

  // The decode kernel.

  // The time to start a wave, each CTA of the first wave, and a norm.
  double decode_launch = 2330;  // [1500, 6000]
  double decode_cta = 15.9;  // [2, 40]
  double decode_affine = 930;  // [200, 3000]
  // A warpgroup's time for a K-block: with no norm, with one, for 64 rows, and for each box.
  double decode_k_block = 210;  // [50, 1200]
  double decode_normalized_k_block = 421;  // [100, 2000]
  double decode_rows = 461;  // [50, 1200]
  double decode_box = 496;  // [50, 1200]
  // An SM's time to take in one line of weights.
  double decode_line = 4.5;  // [1, 8]
  // A first pass over x: its time over that of the second, and the exchange of its statistics.
  double decode_first_pass = 0.573;  // [0.2, 2]
  double decode_exchange = 2910;  // [500, 8000]
  // The time to add up the largest tile, and what each further part of K adds to it.
  double decode_sum = 4540;  // [1000, 15000]
  double decode_split = 362;  // [50, 1500]
  // A warp's time to finish and store one strip.
  double decode_strip = 943;  // [200, 3000]
};
// clang-format on

inline constexpr CostParameters kFittedParameters;

}  // namespace freenorm::detail
