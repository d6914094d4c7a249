// The fitted parameters of the cost model. benchmarks/costs/fit.py writes their values.
//
// The range after each is where the fit may put it. To add a parameter, add a line of that form.
// Times are in cycles of the SM's clock.
#pragma once

namespace freenorm::detail {

// clang-format off
struct CostParameters {
  // What several kernels share.

  // The time of a streaming kernel with no work.
  double launch = 4440;  // [2000, 8000]
  // The share of its peak rate that DRAM reaches.
  double dram_efficiency = 0.962;  // [0.7, 1]
  // Half of the second reads miss, once this share of L2's size has passed through it.
  double l2_share = 0.409;  // [0.2, 2]
  // The relative cost of rows that start within a line: on a sector, or not even on that.
  double on_sector = 1.52;  // [1, 2.5]
  double off_sector = 2.41;  // [1.2, 4]
  // An SM's time to take in one line of an operand.
  double sm_line = 1.52;  // [0.5, 4]

  // The mainloop of our GEMM.

  // What each CTA adds to a launch in clusters.
  double clustered_cta = 23.8;  // [3, 60]
  // The time for several clusters to form a peer group.
  double form_groups = 8090;  // [2000, 18000]
  // The time of our GEMM with no work.
  double gemm_launch = 5050;  // [1500, 8000]
  // A warp's time to start a K-block.
  double k_block_issue = 329;  // [100, 800]
  // What two CTAs that share their weights wait for each other, in every K-block.
  double pair_k_block = 19;  // [5, 300]
  // L2's time to give every SM one line.
  double l2_line = 2.48;  // [0.5, 8]
  // The MMAs' time at the power limit, over that at their peak rate.
  double mma_power = 0.846;  // [0.7, 1.6]
  // The share of a warp's time to measure x that counts at the power limit too.
  double measure_power = 0.262;  // [0.03, 1]
  // The share of DRAM's time by which it delays an SM that has other work.
  double dram_exposed = 0.27;  // [0.05, 1]

  // The epilogues of our GEMM.

  // How much longer a warp takes for each other warpgroup.
  double contention = 0.296;  // [0.05, 1]
  // The share of the epilogue steps' time that the tensor cores wait.
  double exposed_steps = 0.285;  // [0.05, 1]
  // The share that an epilogue bears of the further cost of rows that start within a line.
  double epilogue_straddling = 0.21;  // [0.02, 1]
  // Cold code makes an epilogue's first run longer by its arithmetic on this many panels.
  double cold_panels = 0.546;  // [0.2, 4]
  // The time to poll the mailboxes of eight peers.
  double exchange = 561;  // [100, 2500]
  // What each tile of a row adds to a round, by arriving later than the others.
  double exchange_peer = 39.5;  // [1, 200]
  // A warp's time to measure a K-block, for each norm.
  double measure_rms = 390;  // [150, 1200]
  double measure_layer = 673;  // [150, 1200]
  // The time to turn a tile's sums into its rows' scalings.
  double conclude = 506;  // [20, 3000]

  // A lone warp's work on one panel.

  // The time of any hold.
  double hold = 81.8;  // [50, 800]
  // What a tile loses if the one before it had other weights.
  double new_columns = 189;  // [10, 1000]
  // The time for one byte of each element: to store it, or to have it go through the pipeline.
  double stored_byte = 156;  // [30, 600]
  double pipeline_byte = 75.5;  // [15, 300]
  // The time to apply a vector with a value for each column, or to sum each column.
  double column_terms = 252;  // [30, 800]
  // The time for the sums over each row that a norm or its backward pass needs.
  double row_sums = 382;  // [100, 1500]
  // The time to read a panel of the normalized rows again, where no registers keep it.
  double revisit = 271;  // [20, 1000]
  // The time of any activation or gate, and what a sigmoid or an erf adds to it.
  double activate = 588;  // [50, 1500]
  double sigmoid = 303;  // [50, 2000]
  double erf = 372;  // [50, 2000]
  // The time of a derivative over that of its activation.
  double derivative = 0.954;  // [0.8, 3]
  // The wait for a gate's two panels, which no earlier step can request.
  double gated_load = 425;  // [50, 3000]

  // The ping-pong schedule.

  // Its times over those above: for the MMAs, to hold and store a panel, and to activate one.
  double ping_pong_mma = 1.05;  // [0.8, 1.5]
  double ping_pong_store = 0.76;  // [0.3, 3]
  // Takes the place of epilogue_straddling.
  double ping_pong_straddling = 0.406;  // [0.05, 2]
  double ping_pong_activation = 0.385;  // [0.2, 2]

  // cuBLASLt.

  // The time of a product with no work.
  double cublas_launch = 3280;  // [1500, 6000]
  // The MMAs' time over that at their peak rate, and how that grows with the logarithm of the time.
  double cublas_mma = 1.14;  // [0.9, 1.6]
  double cublas_throttling = 0.016;  // [0.003, 0.1]
  // The share that it bears of the further cost of rows that start within a line.
  double cublas_straddling = 0.693;  // [0.2, 1.5]
  // cuBLASLt's time for its bytes, over that of DRAM alone.
  double cublas_dram = 1.13;  // [0.9, 1.5]
  // The latency for each term of a sum, and its limit, at which K is split instead.
  double cublas_term = 5.09;  // [1, 12]
  double cublas_split_k = 9020;  // [3000, 25000]
  // An SM's time for a byte of the output, and for a byte of a matrix that is added to it.
  double cublas_stored_byte = 0.0587;  // [0.01, 0.2]
  double cublas_added_byte = 0.0801;  // [0.02, 0.8]
  // The same where K is under 512, for which cuBLASLt has only slower kernels that add.
  double cublas_shallow_added_byte = 0.533;  // [0.05, 1.5]

  // The streaming kernels.

  // An SM's time to move one line.
  double pass_line = 9.47;  // [2, 16]
  // What the norm of cuBLASLt's product adds to a launch, going forward and going backward.
  double forward_pass_start = 938;  // [200, 5000]
  double backward_pass_start = 3740;  // [1000, 10000]
  // The latency for each part of the column sums that are added up.
  double part_latency = 2.5;  // [0.5, 20]
  // How many times as long the fold takes for a transposed weight.
  double fold_transposed = 2.35;  // [1, 5]

  // The decode kernel.

  // The time to start a wave, each CTA of the first wave, and a norm.
  double decode_launch = 2410;  // [1500, 6000]
  double decode_cta = 17.9;  // [2, 40]
  double decode_affine = 983;  // [200, 3000]
  // A warpgroup's time for a K-block: with no norm, with one, for 64 rows, and for each box.
  double decode_k_block = 185;  // [50, 1200]
  double decode_normalized_k_block = 411;  // [100, 2000]
  double decode_rows = 412;  // [50, 1200]
  double decode_box = 584;  // [50, 1200]
  // An SM's time to take in one line of weights.
  double decode_line = 4.91;  // [1, 8]
  // A first pass over x: its time over that of the second, and the exchange of its statistics.
  double decode_first_pass = 0.511;  // [0.2, 2]
  double decode_exchange = 2980;  // [500, 8000]
  // The time to add up the largest tile, and what each further part of K adds to it.
  double decode_sum = 4180;  // [1000, 15000]
  double decode_split = 403;  // [50, 1500]
  // A warp's time to finish and store one strip.
  double decode_strip = 678;  // [200, 3000]
};
// clang-format on

inline constexpr CostParameters kFittedParameters;

}  // namespace freenorm::detail
