// The time of our GEMM, with any epilogue.
#pragma once

#include "freenorm/activation.h"
#include "host/cost/model.h"
#include "host/planner/planning.h"

namespace freenorm::detail {

// What an epilogue does.
struct EpilogueWork {
  // The bytes for each element of the product: those that the epilogue steps store, those that they
  // load, and those that go through the pipeline.
  double stored_bytes = kOperandBytes;
  double loaded_bytes = 0;
  double pipeline_bytes = 0;
  // A lone warp's time for the arithmetic on one panel: in hold, and in the epilogue steps.
  double hold = 0;
  double steps = 0;
  // A warp's time to measure one K-block of x. Only a CTA's first tile in a row of tiles does so.
  double measure = 0;
  int exchange_rounds = 0;
};

// A lone warp's time to apply an activation to one panel.
double activation_time(Activation activation, const CostParameters& parameters);

double gemm_time(const ProductShape& shape, const EpilogueWork& epilogue, const GemmConfig& config,
                 const CostModel& model);

}  // namespace freenorm::detail
