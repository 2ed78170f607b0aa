cmake_minimum_required(VERSION 3.19)
project(jaxnorm LANGUAGES NONE)

option(JAXNORM_WERROR "Treat warnings as errors" OFF)
set(JAXNORM_SANITIZE "" CACHE STRING "The sanitizers to build with, as -fsanitize takes them")
set(JAXNORM_REPLAY "" CACHE FILEPATH "The source of the tests' program that calls a kernel")

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Ends the build. pip then installs the Python code with this reason, for `python -m jaxnorm`.
macro(give_up reason)
  if(NOT SKBUILD)
    message(FATAL_ERROR "${reason}")
  endif()
  file(WRITE "${CMAKE_BINARY_DIR}/build_failure.txt" "${reason}")
  install(FILES "${CMAKE_BINARY_DIR}/build_failure.txt" DESTINATION jaxnorm/_backends/cpu)
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  give_up("no working C++ compiler was found")
endif()
enable_language(CXX)
set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(MSVC)
  give_up("${compiler} lacks the vector extensions and the options of GCC and Clang")
endif()

# The slowest to compile come first.
set(KERNELS src/tiles.cc src/rows.cc src/columns.cc src/narrow.cc src/lrn.cc src/channels.cc
            src/call.cc src/pages.cc src/threads.cc)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(src)
include_directories(SYSTEM "${JAXLIB}/include")

set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
try_compile(compiles "${CMAKE_BINARY_DIR}/probe" "${CMAKE_SOURCE_DIR}/src/handler.cc"
            COMPILE_DEFINITIONS "-I\"${JAXLIB}/include\"" OUTPUT_VARIABLE output)
if(NOT compiles)
  string(REGEX MATCH "error:[^\n\"\\]*" error "${output}")
  give_up("${compiler} could not compile them (${error})")
endif()

add_compile_options(-Wall -Wextra -fno-math-errno -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Copies of each loop for each option would double the build's time. The warning is about arrays
  # of sums, of which only the entries that were written are read.
  add_compile_options(-fno-unswitch-loops -fno-split-loops -Wno-maybe-uninitialized)
endif()
if(JAXNORM_WERROR)
  add_compile_options(-Werror)
endif()
if(JAXNORM_SANITIZE)
  set(sanitizers -fsanitize=${JAXNORM_SANITIZE} -fno-sanitize-recover=all)
  add_compile_options(-O1 ${sanitizers})
  add_compile_definitions(JAXNORM_SANITIZE)
  add_link_options(${sanitizers})
endif()

# One library for each instruction set. Within a single one, the linker could give the baseline
# code an AVX copy of a function that both use.
function(add_kernels isa)
  add_library(${isa} MODULE ${KERNELS} src/handler.cc)
  set_target_properties(${isa} PROPERTIES PREFIX kernels_ SUFFIX .so)
  target_compile_options(${isa} PRIVATE ${ARGN})
  install(TARGETS ${isa} DESTINATION jaxnorm/_backends/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(baseline -DJAXNORM_FEW_LOOPS)  # so few processors need it that build time comes first
else()
  add_kernels(baseline)
endif()

if(JAXNORM_REPLAY)
  find_package(Threads REQUIRED)
  add_executable(replay EXCLUDE_FROM_ALL ${KERNELS} "${JAXNORM_REPLAY}")
  target_link_libraries(replay PRIVATE Threads::Threads)
endif()
