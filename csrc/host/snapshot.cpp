#include "host/snapshot.h"

namespace py = pybind11;

namespace lionk {
namespace {

// The part of DLPack's ABI, major version 1, that describes a tensor without taking ownership.
struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DLExchange {
  uint32_t major, minor;
  void* older;
  void *allocate, *export_managed, *import_managed;
  int (*describe)(void* object, DLTensor* out);
};

const DLExchange* find_exchange() {
  const py::object capsule =
      py::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
  const auto* exchange = static_cast<const DLExchange*>(capsule.cast<py::capsule>().get_pointer());
  while (exchange && exchange->major != 1) exchange = static_cast<DLExchange*>(exchange->older);
  if (!exchange || !exchange->describe) {
    throw std::runtime_error("lionk_cuda: this version of torch does not offer DLPack 1");
  }
  return exchange;
}

// Types that the kernels do not take never reach them: the signature sends those to the checks.
Format format_of(const DLTensor& tensor) {
  constexpr int kIntCode = 0, kBfloatCode = 4;
  if (tensor.type_code == kIntCode) return kInt16;
  if (tensor.type_code == kBfloatCode) return kBF16;
  return tensor.type_bits == 16 ? kF16 : kF32;
}

}  // namespace

Snapshot::Snapshot(const py::sequence& columns) {
  static const DLExchange* exchange = nullptr;  // guarded by the GIL
  if (!exchange) exchange = find_exchange();
  constexpr int64_t kMissing = -1, kUnreadable = -2;

  for (int role = 0; role < kRoles; ++role) {
    const auto column = columns[role].cast<py::list>();
    arrays_[role].resize(column.size());
    if (role == kWeight) {
      sizes_.resize(column.size());
      signature_.reserve(32 * column.size());
    }
    signature_.push_back(column.size());
    for (size_t slot = 0; slot < column.size(); ++slot) {
      PyObject* object = PyList_GET_ITEM(column.ptr(), slot);
      DLTensor tensor;
      if (object == Py_None) {
        signature_.push_back(kMissing);
        continue;
      }
      if (exchange->describe(object, &tensor) != 0) {  // sparse, for one
        PyErr_Clear();
        signature_.push_back(kUnreadable);
        continue;
      }
      arrays_[role][slot] = {reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset,
                             format_of(tensor)};
      signature_.push_back(reinterpret_cast<int64_t>(Py_TYPE(object)));
      signature_.push_back(int64_t{tensor.device_type} << 48 |
                           int64_t{tensor.device_id & 0xffff} << 32 | int64_t{tensor.ndim} << 16 |
                           tensor.type_code << 8 | tensor.type_bits);
      int64_t size = 1;
      for (int axis = 0; axis < tensor.ndim; ++axis) {
        size *= tensor.shape[axis];
        signature_.push_back(tensor.shape[axis]);
        signature_.push_back(tensor.shape[axis] > 1 ? tensor.strides[axis] : 0);
      }
      if (role == kWeight) sizes_[slot] = size;
    }
  }
}

py::bytes Snapshot::signature() const {
  return {reinterpret_cast<const char*>(signature_.data()), signature_.size() * sizeof(int64_t)};
}

Array Snapshot::array(Role role, int slot, int64_t offset) const {
  if (arrays_[role].empty()) return {};
  const Array array = arrays_[role].at(slot);
  return array ? Array(array.address() + offset * array.element_bytes(), array.format()) : array;
}

float* Snapshot::floats(Role role, int slot) const {
  return reinterpret_cast<float*>(array(role, slot).address());
}

}  // namespace lionk
