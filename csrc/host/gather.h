// Collects a step's gradients and state. It is the twin of `gather` in
// lionk_cuda/backends/gather.py, which says what it returns.
#pragma once

#include <pybind11/pytypes.h>

namespace lionk {

// Returns the columns: the weights, their gradients, and one for each of `keys`.
pybind11::list gather(const pybind11::list& weights, const pybind11::object& states,
                      const pybind11::tuple& keys);

}  // namespace lionk
