cmake_minimum_required(VERSION 3.24)
project(mlmfast LANGUAGES CXX)

set(MLMFAST_CUDA AUTO CACHE STRING "Build the device half: ON, OFF, or AUTO for wherever nvcc is found")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_native NO_EXTRAS csrc/module.cpp csrc/host.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

if(MLMFAST_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(MLMFAST_CUDA ${CMAKE_CUDA_COMPILER})
endif()

if(MLMFAST_CUDA)
  # Machine code for Ampere and Hopper, and PTX that the driver compiles for anything newer.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  target_sources(_native PRIVATE csrc/device.cu)
  target_compile_definitions(_native PRIVATE MLMFAST_WITH_CUDA)
  # A static runtime does not depend on the CUDA version that torch brings.
  set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17
                                           CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "mlmfast: building without nvcc; sampling and packing will run on the host")
endif()
