cmake_minimum_required(VERSION 3.20)
project(baton LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(BATON_OPTIMIZATION -O3 CACHE STRING "With sanitizers, -O1 compiles in a third of the time")
# A compiler that is free to fuse a multiply and an add may do so in one copy of a loop and not in another,
# and a row's bits would then depend on its batch.
set(BATON_OPTIONS ${BATON_OPTIMIZATION} -ffp-contract=off -fno-strict-aliasing -Wall -Wextra)

# pip builds for Python's stable ABI, with nanobind's own part in a package. Other builds link that part in.
if(SKBUILD_SABI_COMPONENT)
    set(BATON_STABLE_ABI BACKEND_MODULE nanobind_backend)
endif()

nanobind_add_module(_native ${BATON_STABLE_ABI} NOMINSIZE NB_SUPPRESS_WARNINGS
    csrc/batch.cpp
    csrc/elementary.cpp
    csrc/instruction_sets.cpp
    csrc/int4.cpp
    csrc/link.cpp
    csrc/machine.cpp
    csrc/matrix.cpp
    csrc/module.cpp
    csrc/ops/adapters.cpp
    csrc/ops/attention.cpp
    csrc/ops/exchange.cpp
    csrc/ops/expert_exchange.cpp
    csrc/ops/experts.cpp
    csrc/ops/hidden_states.cpp
    csrc/ops/linear.cpp
    csrc/ops/op.cpp
    csrc/ops/sample_rows.cpp
    csrc/ops/recurrent.cpp
    csrc/ops/routing.cpp
    csrc/ops/rowwise.cpp
    csrc/plan.cpp
    csrc/program.cpp
    csrc/sampler.cpp
    csrc/thread_pool.cpp
)
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE ${BATON_OPTIONS})
target_link_libraries(_native PRIVATE Threads::Threads)

# Compiles the kernels into namespace baton::<name>, over csrc/kernels/vector_<layer>.h, with the flags given.
function(add_instruction_set name layer)
    add_library(kernels_${name} OBJECT csrc/kernels/kernels.cpp)
    target_compile_definitions(kernels_${name} PRIVATE BATON_ISA=${name} BATON_VECTOR_HEADER="vector_${layer}.h")
    target_compile_options(kernels_${name} PRIVATE ${BATON_OPTIONS} ${ARGN})
    target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(AVX512_OPTIONS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    add_instruction_set(avx2 avx2 -mavx2 -mfma -mf16c)
    add_instruction_set(avx512 avx512 ${AVX512_OPTIONS})
    add_instruction_set(avx512_vnni avx512 ${AVX512_OPTIONS} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon neon)
    add_instruction_set(neon_dotprod neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION baton/backends/cpu)
