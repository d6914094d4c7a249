// The fitted parameters of the cost model. benchmarks/costs/fit.py writes their values.
//
// The range after each is where the fit may put it. To add a parameter, add a line of that form.
// Times are in cycles of the SM's clock.
#pragma once

namespace freenorm::detail {

// clang-format off
struct CostParameters {
  // Every kernel.

  // The time of a kernel that does no work.
  double launch = 4490;  // [2000, 8000]
  // The share of its peak rate that DRAM reaches.
  double dram_efficiency = 0.916;  // [0.7, 1]
  // Half of the second reads miss, once this share of L2's size has passed through it.
  double l2_share = 0.636;  // [0.2, 2]
  // How much more a line costs L2 if it does not start on a sector.
  double straddling = 2.59;  // [1, 3]
  // An SM's time to take in one line of an operand.
  double sm_line = 1.26;  // [0.5, 4]
  // The share of DRAM's time that it takes from the tensor cores, by drawing power.
  double dram_power = 0.129;  // [0.05, 1]

  // The mainloop of our GEMM.

  // The time to start a cluster, for the root of the number of a CTA's peers.
  double cluster_launch = 1300;  // [50, 2000]
  // The time for several clusters to form a peer group.
  double form_groups = 6000;  // [2000, 18000]
  // A warp's time to start a K-block.
  double k_block_issue = 324;  // [100, 800]
  // The wait for each other CTA of a cluster, in every K-block.
  double cluster_k_block = 28.5;  // [5, 200]
  // L2's time to give every SM one line.
  double l2_line = 2.09;  // [0.5, 8]
  // At the power limit: the MMAs' time over that at their peak rate, and the time for a line.
  double mma_power = 0.75;  // [0.7, 1.6]
  double line_power = 0.0645;  // [0.02, 1]
  // The share of DRAM's time by which a busy SM's loads are late.
  double dram_exposed = 0.359;  // [0.05, 1]

  // The epilogues of our GEMM.

  // How much longer a warp takes for each other warpgroup.
  double contention = 0.287;  // [0.05, 1]
  // The share of the epilogue steps' time that the tensor cores wait.
  double exposed_steps = 0.0522;  // [0.02, 1]
  // The time to poll the mailboxes of eight peers.
  double exchange = 500;  // [100, 2500]
  // A warp's time to measure a K-block, for each norm.
  double measure_rms = 398;  // [150, 1200]
  double measure_layer = 582;  // [150, 1200]
  // The rest of this group are a lone warp's times for one panel. This is for any hold.
  double hold = 265;  // [50, 800]
  // The time to load or store one byte for each element.
  double panel_byte = 99.7;  // [30, 600]
  // The time to apply a vector with a value for each column, or to sum each column.
  double column_terms = 257;  // [30, 800]
  // The time for the sums over each row, going forward and going backward.
  double row_sums = 158;  // [25, 1000]
  double gradient_sums = 316;  // [50, 2000]
  // The time of any activation or gate, and what a sigmoid or an erf adds to it.
  double activate = 491;  // [50, 1500]
  double sigmoid = 662;  // [50, 2000]
  double erf = 740;  // [50, 2000]
  // The time of a derivative over that of its activation.
  double derivative = 1.51;  // [1, 3]

  // The ping-pong schedule. Each is its time over that on the interleaved schedule.

  double ping_pong_mma = 1.03;  // [0.8, 1.5]
  double ping_pong_measure = 0.505;  // [0.1, 2]
  double ping_pong_epilogue = 1.29;  // [0.3, 3]

  // cuBLASLt.

  // The MMAs' time over that at their peak rate.
  double cublas_mma = 1.22;  // [0.9, 1.6]
  // The latency for each term of a sum, and its limit, at which K is split instead.
  double cublas_term = 2.75;  // [1, 10]
  double cublas_split_k = 8440;  // [2000, 20000]
  // An SM's time for a byte of the output, and for a byte of a matrix that is added to it.
  double cublas_stored_byte = 0.0346;  // [0.005, 0.1]
  double cublas_added_byte = 0.296;  // [0.01, 0.5]

  // The streaming kernels.

  // An SM's time to move one line.
  double pass_line = 8.63;  // [2, 16]
  // What the backward pass of a norm adds to a launch.
  double backward_pass_start = 3160;  // [1000, 10000]
  // The fold's latency for each element of a row, and its slowdown for a transposed weight.
  double fold_column = 0.233;  // [0.05, 4]
  double fold_transposed = 2.58;  // [1, 5]

  // The decode kernel.

  // The time to start each CTA of the first wave.
  double decode_cta = 13.7;  // [2, 40]
  // A warpgroup's time for a K-block: with no norm, with one, for 64 rows, and for each box.
  double decode_k_block = 297;  // [100, 1200]
  double decode_normalized_k_block = 644;  // [100, 2000]
  double decode_rows = 464;  // [50, 1200]
  double decode_box = 268;  // [50, 1200]
  // An SM's time to take in one line of weights.
  double decode_line = 3.85;  // [1, 8]
  // A first pass over x: its time over that of the second, and the exchange of its statistics.
  double decode_first_pass = 0.436;  // [0.2, 2]
  double decode_exchange = 2760;  // [500, 8000]
  // The time to add up and store the largest tile, and what each further part of K adds to it.
  double decode_sum = 5140;  // [1000, 15000]
  double decode_split = 352;  // [50, 1500]
};
// clang-format on

inline constexpr CostParameters kFittedParameters;

}  // namespace freenorm::detail
