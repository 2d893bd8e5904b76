// Each kernel by its name, behind the checks of its arguments.
#pragma once

#include <string>

#include "arguments.h"

namespace mlmfast::cpu {

using Launcher = void (*)(const Arguments& given, const Kernels& kernels, int threads);

Launcher launcher_of(const std::string& kernel);

}  // namespace mlmfast::cpu
