// It uses CPython's own calls, since it visits some six thousand attributes at each call of a twelve-layer model.
#include "survey.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace py = pybind11;

namespace mlmfast {
namespace {

class Walk {
 public:
  Walk(const py::tuple& tensor_types, const py::str& ignored, py::handle by_identity)
      : tensor_types_(tensor_types), by_identity_(by_identity), ignored_(py::hash(ignored)) {}

  void add_module(PyObject* module) {
    add_address(Py_TYPE(module));
    if (module == Py_None) return;
    if (++depth_ > kMostDepth) throw py::value_error("a module holds itself among its submodules");
    modules.append(module);
    for_each_item(attributes_of(module).ptr(), [this](PyObject* name, PyObject* value) { add_attribute(name, value); });
    add(kEnd);
    --depth_;
  }

  uint64_t digest = 0;
  py::list modules, tensors;

 private:
  static constexpr int kMostDepth = 200;
  static constexpr uint64_t kEnd = 0x243F6A8885A308D3u;

  // The two halves of a 128-bit product, which depend on every bit of the word and of all before it.
  void add(uint64_t word) {
    const auto product = static_cast<unsigned __int128>(digest ^ word ^ kEnd) * 0x9E3779B97F4A7C15u;
    digest = uint64_t(product) ^ uint64_t(product >> 64);
  }

  void add_address(void* object) {
    add(reinterpret_cast<uintptr_t>(object));
    if (!by_identity_.is_none()) by_identity_.attr("append")(py::handle(static_cast<PyObject*>(object)));
  }

  static py::object attributes_of(PyObject* object) {
    PyObject* const attributes = PyObject_GenericGetDict(object, nullptr);
    if (!attributes) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(attributes);
  }

  template <class Body>
  static void for_each_item(PyObject* dictionary, const Body& body) {
    PyObject *key, *value;
    for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &key, &value);) body(key, value);
  }

  static Py_hash_t hash_of_name(PyObject* name) { return PyUnicode_CheckExact(name) ? PyObject_Hash(name) : 0; }

  void add_attribute(PyObject* name, PyObject* value) {
    const bool is_dictionary = PyDict_Check(value);
    if (is_dictionary && PyDict_GET_SIZE(value) == 0) return;  // most of all: a module has a dozen for its hooks
    const Py_hash_t hash = hash_of_name(name);
    if (hash == ignored_) return;
    add(hash);
    if (is_dictionary) {
      add_dictionary(value, hash == submodules_);
    } else if (hash == config_ && Py_TYPE(value)->tp_dictoffset != 0) {
      add_config(value);
    } else if (!add_plain(value) && !add_collection(value)) {
      add_address(value);
    }
  }

  // A hook is known by its key, which no other hook ever has, so it need not be kept alive.
  void add_dictionary(PyObject* dictionary, bool holds_modules) {
    for_each_item(dictionary, [&](PyObject* key, PyObject* value) {
      add_plain(key);
      holds_modules ? add_module(value) : add_member(value);
    });
    add(kEnd);
  }

  // Most modules of a model name the same one.
  void add_config(PyObject* config) {
    add(config == last_config_);
    if (config == last_config_) return;
    last_config_ = config;
    add_address(Py_TYPE(config));
    for_each_item(attributes_of(config).ptr(), [this](PyObject* name, PyObject* value) {
      add(hash_of_name(name));
      if (!PyDict_Check(value) && !add_plain(value) && !add_collection(value)) add_address(value);
    });
  }

  void add_member(PyObject* value) {
    if (!add_plain(value)) add_address(Py_TYPE(value));
  }

  bool add_collection(PyObject* value) {
    if (PyAnySet_Check(value)) {
      add(PySet_GET_SIZE(value));
      return true;
    }
    if (!PyList_Check(value) && !PyTuple_Check(value)) return false;
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
    add(size);
    for (Py_ssize_t place = 0; place < size; ++place) add_member(PySequence_Fast_GET_ITEM(value, place));
    return true;
  }

  // Numbers and texts by their values, and tensors by their types and where they came first. False for anything else.
  bool add_plain(PyObject* value) {
    if (value == Py_None || PyBool_Check(value)) {
      add(reinterpret_cast<uintptr_t>(value));
    } else if (PyUnicode_CheckExact(value) || PyLong_CheckExact(value)) {
      add(PyObject_Hash(value));
    } else if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      uint64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      add(bits);
    } else {
      return add_tensor(value);
    }
    return true;
  }

  bool add_tensor(PyObject* value) {
    for (const py::handle kind : tensor_types_) {
      if (reinterpret_cast<PyObject*>(Py_TYPE(value)) == kind.ptr()) {
        add_address(kind.ptr());
        add(std::find(seen_tensors_.begin(), seen_tensors_.end(), value) - seen_tensors_.begin());
        seen_tensors_.push_back(value);
        tensors.append(value);
        return true;
      }
    }
    return false;
  }

  static Py_hash_t hash_of(const char* name) { return py::hash(py::str(name)); }

  const py::tuple& tensor_types_;
  const py::handle by_identity_;
  const Py_hash_t ignored_, submodules_ = hash_of("_modules"), config_ = hash_of("config");
  PyObject* last_config_ = nullptr;
  std::vector<PyObject*> seen_tensors_;
  int depth_ = 0;
};

}  // namespace

py::tuple survey(const py::sequence& roots, const py::tuple& tensor_types, const py::str& ignored,
                 py::handle by_identity) {
  Walk walk(tensor_types, ignored, by_identity);
  for (const py::handle root : roots) walk.add_module(root.ptr());
  return py::make_tuple(walk.digest, walk.modules, walk.tensors);
}

}  // namespace mlmfast
