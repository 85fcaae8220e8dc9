cmake_minimum_required(VERSION 3.18)
project(llama_cpp LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(vendor/ggml)

# NO_EXTRAS: link-time optimization could carry one instruction set's code into another's.
pybind11_add_module(_native NO_EXTRAS
    src/batch.cpp
    src/bindings/backend.cpp
    src/bindings/context.cpp
    src/bindings/file.cpp
    src/bindings/graph.cpp
    src/bindings/module.cpp
    src/bindings/program.cpp
    src/bindings/sampling.cpp
    src/bindings/text.cpp
    src/context.cpp
    src/kv_cache.cpp
    src/kv_edits.cpp
    src/kv_states.cpp
    src/kv_windows.cpp
    src/sampler.cpp
    src/sentencepiece.cpp
)
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # pybind11 takes long to read
target_include_directories(_native PRIVATE src)
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow -Wconversion -ffp-contract=off)
target_link_libraries(_native PRIVATE ggml)
# PyTorch brings another CUDA runtime into the process, whose names must not stand in for those of ours.
target_link_options(_native PRIVATE $<$<AND:$<PLATFORM_ID:Linux>,$<NOT:$<TARGET_EXISTS:ggml_fibres>>>:LINKER:--exclude-libs,ALL>)
install(TARGETS _native LIBRARY DESTINATION llama_cpp)
