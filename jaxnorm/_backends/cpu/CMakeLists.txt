cmake_minimum_required(VERSION 3.19)
project(jaxnorm LANGUAGES CXX)

option(JAXNORM_WERROR "Treat warnings as errors" OFF)
option(JAXNORM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# One library for each instruction set. Within a single one, the linker could give the baseline
# code an AVX2 copy of a function that both use.
function(add_kernels isa)
  add_library(${isa} MODULE
    src/sweeps.cc src/rows_backward.cc src/rows_forward.cc src/columns.cc src/lrn.cc
    src/channels.cc src/handler.cc src/call.cc src/threads.cc)
  set_target_properties(${isa} PROPERTIES
    PREFIX kernels_ SUFFIX .so CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${isa} SYSTEM PRIVATE "${JAXLIB}/include")
  target_compile_options(${isa} PRIVATE -Wall -Wextra -fno-math-errno -ffp-contract=fast ${ARGN})
  if(JAXNORM_WERROR)
    target_compile_options(${isa} PRIVATE -Werror)
  endif()
  if(JAXNORM_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${isa} PRIVATE -O1 ${sanitizers})
    target_compile_definitions(${isa} PRIVATE JAXNORM_SANITIZE)
    target_link_options(${isa} PRIVATE ${sanitizers})
  endif()
  install(TARGETS ${isa} DESTINATION jaxnorm/_backends/cpu)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()
