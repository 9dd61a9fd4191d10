# The native CPU kernels. If this build fails, pyproject.toml has gradkit installed without them.
cmake_minimum_required(VERSION 3.18)
project(gradkit LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('jaxlib').locate_file('jaxlib/include'))"
  OUTPUT_VARIABLE XLA_HEADERS
  OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(kernels MODULE
  native/dense.cc native/extrema.cc native/kernel.cc native/sparse.cc native/version.cc)
target_include_directories(kernels SYSTEM PRIVATE "${XLA_HEADERS}")
target_compile_features(kernels PRIVATE cxx_std_17)
target_compile_options(kernels PRIVATE -Wall -Wno-psabi -ffp-contract=fast)
target_link_libraries(kernels PRIVATE Threads::Threads)
set_target_properties(kernels PROPERTIES PREFIX lib SUFFIX .so CXX_VISIBILITY_PRESET hidden)
install(TARGETS kernels LIBRARY DESTINATION gradkit/_native)
