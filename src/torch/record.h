// Records: structs whose fields are an operator's arguments or results, by name.
//
// python/freenorm/_ops/schema.py flattens a NamedTuple in the same way, and a test compares the two
// signatures. So neither side passes a value by a position that someone has to count.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// Makes a struct a record with these members, in this order.
#define FREENORM_FIELDS(...)                                    \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace freenorm::detail {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalType = std::optional<ScalarType>;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

template <class T>
concept Record = requires { T::kFieldNames; };

// Visits the fields of a record and of the records in it, or a value that is not a record.
template <class T>
void for_each_leaf(T& value, auto&& visit) {
  if constexpr (Record<T>) {
    std::apply([&](auto&... field) { (for_each_leaf(field, visit), ...); }, value.fields());
  } else {
    visit(value);
  }
}

// How a schema spells a type.
inline std::string spelling(const Tensor& /*value*/) { return "Tensor"; }
inline std::string spelling(bool /*value*/) { return "bool"; }
inline std::string spelling(std::int64_t /*value*/) { return "int"; }
inline std::string spelling(double /*value*/) { return "float"; }
inline std::string spelling(ScalarType /*value*/) { return "ScalarType"; }
inline std::string spelling(const std::string& /*value*/) { return "str"; }

template <class T>
std::string spelling(const std::optional<T>& /*value*/) {
  return spelling(T{}) + "?";
}

template <class T>
std::string spelling(const std::vector<T>& /*value*/) {
  return spelling(T{}) + "[]";
}

// Removes the first name from a list with commas, and returns it.
inline std::string take_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 2, names.size()));
  return std::string(name);
}

// "Tensor x, Tensor? norm_weight": a record's name is a prefix of its fields' names.
template <class T>
std::string declarations(T& value, const std::string& name = "") {
  if constexpr (Record<T>) {
    const std::string prefix = name.empty() ? "" : name + "_";
    std::string_view names = T::kFieldNames;
    std::string list;
    const auto append = [&](auto& field) {
      list += (list.empty() ? "" : ", ") + declarations(field, prefix + take_name(names));
    };
    std::apply([&](auto&... field) { (append(field), ...); }, value.fields());
    return list;
  } else {
    return name.empty() ? spelling(value) : spelling(value) + " " + name;
  }
}

}  // namespace freenorm::detail
