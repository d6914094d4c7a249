// The C interface through which model.py calls the planner's cost model.
#include <cstring>
#include <iostream>

#include "replay.h"

using namespace freenorm::detail;

namespace {

// `values` has the members of CostParameters, in order.
CostParameters parameters_of(const double* values) {
  CostParameters parameters;
  std::memcpy(static_cast<void*>(&parameters), values, sizeof parameters);
  return parameters;
}

}  // namespace

extern "C" {

// model.py has the same fields.
struct TimingRow {
  std::int64_t call;
  std::int64_t is_held_out;
  double cycles;
};

int parameter_count() { return sizeof(CostParameters) / sizeof(double); }

// Returns null, and prints the reason, if the file cannot be read.
Timings* open_timings(const char* path) {
  try {
    return new Timings(read_timings(path));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return nullptr;
  }
}

void close_timings(Timings* timings) { delete timings; }

int count_left_out(const Timings* timings) { return timings->left_out; }

// Writes a row for each timed way, unless `rows` is null. Returns their number.
int list_rows(const Timings* timings, TimingRow* rows) {
  int count = 0;
  for (const TimedWays& timed : timings->calls) {
    for (const TimedWay& way : timed.ways) {
      if (rows != nullptr) {
        rows[count] = {&timed - timings->calls.data(), timed.call.is_held_out(), way.cycles};
      }
      ++count;
    }
  }
  return count;
}

// Writes the estimate for each of those rows.
void estimate_rows(const Timings* timings, const double* values, double* cycles) {
  const CostParameters parameters = parameters_of(values);
  for (const TimedWays& timed : timings->calls) {
    for (const TimedWay& way : timed.ways) {
      *cycles++ = way.estimate({timings->device, parameters});
    }
  }
}

void measure_regret(const Timings* timings, const double* values, Regret* regret) {
  *regret = held_out_regret(*timings, parameters_of(values));
}

}  // extern "C"
