// What precedes each of the other files. They also get `Stored`, the type of an element in memory,
// and `Wide`, that in which it is computed.

using int64 = long long;

#define INFINITE __int_as_float(0x7f800000)
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define FOR_EACH_ITEM(item, count) \
  for (int64 item = blockIdx.x * (int64)THREADS + threadIdx.x; item < (count); \
       item += gridDim.x * (int64)THREADS)

// NVIDIA's headers for these two take longer to compile than any of the kernels.
struct Half {
  unsigned short bits;
  __device__ Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct Bfloat {
  unsigned short bits;
  __device__ Bfloat(float x) {
    const unsigned all = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // Ties go to even.
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// Splits the index along the last axis off a flat one.
__device__ inline int64 split_off(int64& rest, int64 size) {
  const int64 before = (unsigned long long)rest / size, index = rest - before * size;
  rest = before;
  return index;
}

// What convolution and pooling read: `image_settings` in windows.py gives these numbers.
struct Axis {
  int64 size, windows, taps, stride, before, dilation, step;
};

struct Image {
  int64 samples, channels, sample_step, channel_step;
  Axis axes[3];

  __device__ int64 positions() const { return axes[0].windows * axes[1].windows * axes[2].windows; }
  __device__ int64 taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
};
