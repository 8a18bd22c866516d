// All that needs the GPU's own instructions. The tests have a twin of this file for the CPU.
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) float shared[];

// From Hopper on, a launch starts while the one before it still runs. Until it has waited, it may read only weights.
// Only then does it let the next one start: a longer queue of waiting blocks was measured to be slower.
DEVICE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// These two are volatile so that each stays on its side of the wait.
DEVICE uint4 load16(const void* address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

DEVICE unsigned load4(const void* address) {
  unsigned v;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(address));
  return v;
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A warp's 16x8 tile of sums, plus the product of a 16x16 and a 16x8 tile of halves.
DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
