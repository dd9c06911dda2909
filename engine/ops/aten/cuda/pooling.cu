// Pooling. LANES neighbouring threads share a window, and then join what they have found.

struct Settings {
  Image image;
  int64 counts_padding, divisor;
};

// The part of a window that lies inside an axis.
struct Span {
  int64 first, taps, padded_taps;

  __device__ Span(const Axis& axis, int64 window) {
    if (!axis.stride) {  // An adaptive pool.
      first = window * axis.size / axis.windows;
      taps = padded_taps = ((window + 1) * axis.size + axis.windows - 1) / axis.windows - first;
      return;
    }
    const int64 start = window * axis.stride - axis.before;
    const auto taps_below = [&](int64 end) {
      const int64 reach = max(end - start, 0LL) + axis.dilation - 1;
      return min(axis.dilation == 1 ? reach : reach / axis.dilation, axis.taps);
    };
    first = start + taps_below(0) * axis.dilation;
    taps = taps_below(axis.size) - taps_below(0);
    padded_taps = taps_below(axis.size + axis.before);
  }
};

// As in PyTorch, the last NaN wins, or else the first of equal values.
struct Largest {
  Wide value;
  int64 index;

  __device__ static Largest of_nothing() { return {0, -1}; }
  __device__ void add(Wide other, int64 at) {
    const bool is_larger = other > value || (other == value && at < index);
    const bool wins = other != other ? value == value || at > index : is_larger;
    if (at >= 0 && (wins || index < 0)) value = other, index = at;
  }
  __device__ void add(const Largest& other) { add(other.value, other.index); }
};

struct Total {
  Sum value;

  __device__ static Total of_nothing() { return {0}; }
  __device__ void add(Wide other, int64) { value += other; }
  __device__ void add(const Total& other) { value += other.value; }
};

// Calls `store` for each window with its number, what was found, and its size without and with
// the padding.
template <typename Found, typename Store>
__device__ inline void pool(const Image& image, const Stored* source, Store store) {
  __shared__ Found shares[LANES > 1 ? THREADS : 1];
  const int lane = threadIdx.x % LANES;
  const int64 count = image.samples * image.channels * image.positions();
  const Axis &z = image.axes[0], &y = image.axes[1], &x = image.axes[2];
  // The threads of a block make the same trips, since they meet at barriers.
  FOR_EACH_ITEM(thread, (count * LANES + THREADS - 1) / THREADS * THREADS) {
    const int64 item = thread / LANES;
    int64 sample = item;
    const Span across(x, split_off(sample, x.windows)), down(y, split_off(sample, y.windows));
    const Span deep(z, split_off(sample, z.windows));
    const int64 channel = split_off(sample, image.channels);
    const Stored* plane = source + sample * image.sample_step + channel * image.channel_step;
    Found found = Found::of_nothing();
    for (int64 a = 0, b = 0, c = lane; item < count; c += LANES) {
      if (c >= across.taps) {
        int64 carry = c;
        c = split_off(carry, across.taps);
        if ((b += carry) >= down.taps) {
          carry = b;
          b = split_off(carry, down.taps);
          if ((a += carry) >= deep.taps) break;
        }
      }
      const int64 i = deep.first + a * z.dilation, j = down.first + b * y.dilation;
      const int64 k = across.first + c * x.dilation;
      found.add(Wide(plane[i * z.step + j * y.step + k * x.step]), (i * y.size + j) * x.size + k);
    }
    for (int gap = LANES / 2; gap; gap /= 2) {
      // Each thread writes its share once, so that no later write overtakes a read.
      if (lane >= gap && lane < 2 * gap) shares[threadIdx.x] = found;
      __syncthreads();
      if (lane < gap) found.add(shares[threadIdx.x + gap]);
    }
    if (LANES > 1) __syncthreads();
    if (item < count && !lane)
      store(item, found, deep.taps * down.taps * across.taps,
            deep.padded_taps * down.padded_taps * across.padded_taps);
  }
}

KERNEL largest(const Settings s, const Stored* x, Stored* out, int64* indices) {
  pool<Largest>(s.image, x, [&](int64 item, const Largest& found, int64, int64) {
    out[item] = Stored(found.value);
    if (indices) indices[item] = found.index;
  });
}

KERNEL average(const Settings s, const Stored* x, Stored* out) {
  pool<Total>(s.image, x, [&](int64 item, const Total& found, int64 taps, int64 padded_taps) {
    const int64 divisor = s.divisor ? s.divisor : s.counts_padding ? padded_taps : taps;
    out[item] = Stored(Wide(found.value) / Wide(divisor));
  });
}
