# Compiler-specific intrinsics and attributes, each with a portable fallback.
from libc.stdint cimport uint64_t

cdef extern from *:
    """
    #include <stdint.h>
    #if defined(__GNUC__)
      #define smoother_ctz(word) __builtin_ctzll(word)
      #define smoother_popcount(word) __builtin_popcountll(word)
      #define smoother_prefetch(address) __builtin_prefetch(address)
      #define SMOOTHER_INLINED __attribute__((always_inline)) void
    #else
      static int smoother_ctz(uint64_t word) {
          int bit = 0;
          for (int width = 32; width; width /= 2)
              if (!(word << (64 - width))) { word >>= width; bit += width; }
          return bit;
      }
      static int smoother_popcount(uint64_t word) {
          int count = 0;
          for (; word; word &= word - 1) count++;
          return count;
      }
      #define smoother_prefetch(address) ((void)0)
      #define SMOOTHER_INLINED void
    #endif

    /* The loader selects a clone at run time, which requires glibc's indirect functions. */
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
      #if __has_attribute(target_clones)
        #define SMOOTHER_VECTORIZED \\
          __attribute__((target_clones("avx512f", "avx2", "default"))) void
      #endif
    #endif
    #ifndef SMOOTHER_VECTORIZED
      #define SMOOTHER_VECTORIZED void
    #endif
    """
    int count_trailing_zeros "smoother_ctz"(uint64_t word) noexcept nogil
    int count_set_bits "smoother_popcount"(uint64_t word) noexcept nogil
    void prefetch_address "smoother_prefetch"(const void* address) noexcept nogil
    # Return types that carry a function attribute, for which Cython has no syntax.
    ctypedef void inlined "SMOOTHER_INLINED"
    ctypedef void vectorized "SMOOTHER_VECTORIZED"
