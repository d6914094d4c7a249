// Records a merge for each result that has parts.
#include "host/attention/split_results.h"

#include "host/attention/launch.h"
#include "host/runtime/cuda_check.h"

namespace freenorm::detail {

SplitParts SplitResults::summed(const Heads& result) {
  return add({.result = result, .sequences = sequences_}, false);
}

SplitParts SplitResults::attention(const Heads& result, const AttentionInputs& inputs, float* lse) {
  return add({.result = result,
              .sequences = sequences_,
              .rate = softmax_rate(scale_of(inputs)),
              .lse = lse},
             inputs.softmax);
}

SplitParts SplitResults::add(SplitMerge merge, bool has_totals) {
  if (splits_ > 1 && merge.result.data != nullptr) {
    merge.parts = lay_out_parts(room_, splits_, merge.result, has_totals);
    merges_.push_back(merge);
  }
  return merge.parts;
}

void SplitResults::merge(bool is_on_hopper, Stream stream) const {
  for (const SplitMerge& each : merges_) {
    check(launch_merge_splits(each, is_on_hopper, stream), "launching the merge of the splits");
  }
}

}  // namespace freenorm::detail
