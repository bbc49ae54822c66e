// Collects a step's gradients and state, for `gather` in lionk_cuda/backends/gather.py.
#pragma once

#include <pybind11/pytypes.h>

namespace lionk {

// Returns the columns: the weights, their gradients, and one for each of `keys`, which may be None.
pybind11::list gather(const pybind11::list& weights, const pybind11::dict& states,
                      const pybind11::tuple& keys);

}  // namespace lionk
