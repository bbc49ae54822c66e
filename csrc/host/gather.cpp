#include "host/gather.h"

#include <pybind11/pybind11.h>

#include <unordered_map>
#include <vector>

namespace lionk {
namespace {

namespace py = pybind11;

// Finds the weights' entries in an optimizer's state by identity, since hashing a tensor runs
// Python code. The state is mostly in the order of the weights, and then its next item is the right
// one.
class Entries {
 public:
  explicit Entries(py::dict states) : states_(std::move(states)) {}

  // Null if there is no entry.
  py::handle of(py::handle weight) {
    Py_ssize_t after = position_;
    PyObject *key, *entry;
    if (PyDict_Next(states_.ptr(), &after, &key, &entry) && key == weight.ptr()) {
      position_ = after;
      return entry;
    }
    if (by_address_.empty()) {
      by_address_.reserve(states_.size());
      for (const auto [owner, held] : states_) {
        by_address_.emplace(owner.ptr(), py::reinterpret_borrow<py::object>(held));
      }
    }
    const auto found = by_address_.find(weight.ptr());
    return found == by_address_.end() ? nullptr : found->second.ptr();
  }

 private:
  py::dict states_;
  Py_ssize_t position_ = 0;
  std::unordered_map<PyObject*, py::object> by_address_;  // filled when it is first needed
};

// A value or none for each slot.
using Values = std::vector<py::object>;

py::list column_of(Values& values) {
  py::list column(values.size());
  for (size_t slot = 0; slot < values.size(); ++slot) {
    py::object value = values[slot] ? std::move(values[slot]) : py::none();
    PyList_SET_ITEM(column.ptr(), slot, value.release().ptr());
  }
  return column;
}

}  // namespace

py::list gather(const py::list& weights, const py::dict& states, const py::tuple& keys) {
  static const py::handle grad_name = PyUnicode_InternFromString("grad");
  const size_t slots = weights.size();
  Values grads(slots);
  std::vector<Values> state(keys.size());
  Entries entries(states);
  for (size_t slot = 0; slot < slots; ++slot) {
    const py::object weight = weights[slot];
    grads[slot] = py::getattr(weight, grad_name);
    const py::handle found = entries.of(weight);
    if (!found) continue;
    const py::dict entry = py::reinterpret_borrow<py::object>(found);
    size_t unread = PyDict_GET_SIZE(entry.ptr());
    for (size_t key = 0; key < state.size() && unread > 0; ++key) {
      PyObject* name = PyTuple_GET_ITEM(keys.ptr(), key);
      PyObject* value = name == Py_None ? nullptr : PyDict_GetItemWithError(entry.ptr(), name);
      if (!value && PyErr_Occurred()) throw py::error_already_set();
      if (!value) continue;
      state[key].resize(slots);
      state[key][slot] = py::reinterpret_borrow<py::object>(value);
      --unread;
    }
  }
  py::list columns;
  columns.append(weights);
  columns.append(column_of(grads));
  for (Values& values : state) columns.append(column_of(values));
  return columns;
}

}  // namespace lionk
