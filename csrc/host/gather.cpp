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

py::list gradients_of(const py::list& weights) {
  static const py::handle name = PyUnicode_InternFromString("grad");
  py::list grads(weights.size());
  for (Py_ssize_t slot = 0; slot < PyList_GET_SIZE(grads.ptr()); ++slot) {
    py::object grad = py::getattr(PyList_GET_ITEM(weights.ptr(), slot), name);
    PyList_SET_ITEM(grads.ptr(), slot, grad.release().ptr());
  }
  return grads;
}

std::vector<py::dict> entries_of(const py::list& weights, const py::dict& states) {
  Entries finder(states);
  const py::dict none;
  std::vector<py::dict> entries;
  entries.reserve(weights.size());
  for (const py::handle weight : weights) {
    const py::handle entry = finder.of(weight);
    entries.emplace_back(py::reinterpret_borrow<py::object>(entry ? entry : none));
  }
  return entries;
}

py::list column_of(const std::vector<py::dict>& entries, py::handle key) {
  py::list column(entries.size());
  for (size_t slot = 0; slot < entries.size(); ++slot) {
    PyObject* value = PyDict_GetItemWithError(entries[slot].ptr(), key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    PyList_SET_ITEM(column.ptr(), slot, Py_NewRef(value ? value : Py_None));
  }
  return column;
}

}  // namespace

py::list gather(const py::list& weights, const py::dict& states, const py::tuple& keys) {
  py::list columns;
  columns.append(weights);
  columns.append(gradients_of(weights));
  const std::vector<py::dict> entries = entries_of(weights, states);
  for (const py::handle key : keys) {
    columns.append(key.is_none() ? py::list() : column_of(entries, key));
  }
  return columns;
}

}  // namespace lionk
