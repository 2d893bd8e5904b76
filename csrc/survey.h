// One walk over a tree of torch modules, which tells whether anything in it has changed since another walk.
#pragma once

#include <pybind11/pybind11.h>

namespace mlmfast {

// Gives (digest, modules, tensors), in an order that equal digests share. mlmfast/models/engine/survey.py says what the
// digest covers. `tensor_types` are listed and not looked into, and the attribute `ignored` is passed over. Whatever
// enters the digest by its address is appended to `by_identity`, unless that is None.
pybind11::tuple survey(const pybind11::sequence& roots, const pybind11::tuple& tensor_types,
                       const pybind11::str& ignored, pybind11::handle by_identity);

}  // namespace mlmfast
