cmake_minimum_required(VERSION 3.24)
project(mlmfast LANGUAGES CXX)

set(MLMFAST_CUDA AUTO CACHE STRING "Build the device half: ON, OFF, or AUTO for wherever nvcc is found")
option(MLMFAST_SANITIZE "Build with AddressSanitizer and UBSan, for `make test-sanitized`" OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(MLMFAST_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/module.cpp csrc/host.cpp csrc/cpu/binding.cpp csrc/cpu/threads.cpp
                    csrc/cpu/prepared_binding.cpp csrc/cpu/prepared_layers.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The CPU kernels are built once for each instruction set, and the module picks one at run time. Nothing else gets
# these flags, so a wheel runs on any processor of its architecture.
function(add_cpu_kernels table lanes)
  add_library(${table} OBJECT csrc/cpu/kernels.cpp)
  set_target_properties(${table} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${table} PRIVATE MLMFAST_TABLE=${table} MLMFAST_LANES=${lanes})
  target_compile_options(${table} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${table})
endfunction()

add_cpu_kernels(kBaseline 4)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MLMFAST_X86)
if(MLMFAST_X86)
  target_compile_definitions(_native PRIVATE MLMFAST_X86)
  add_cpu_kernels(kAvx2 8 -mavx2 -mfma)
  if(MLMFAST_SANITIZE)
    # Sixteen lanes in AVX2's instructions: the same accesses, on a processor without AVX-512 too.
    target_compile_definitions(_native PRIVATE MLMFAST_EMULATE_AVX512)
    add_cpu_kernels(kAvx512 16 -mavx2 -mfma -Wno-psabi)
  else()
    add_cpu_kernels(kAvx512 16 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  endif()
endif()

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
