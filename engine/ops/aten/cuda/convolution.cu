// What a convolution does beside its matrix product. Neighbouring threads take neighbouring
// positions.

// Calls `visit` with each element of a window in turn. The padding reads as zero.
template <typename Visit>
__device__ inline void visit_window(const Image& image, const Stored* plane, int64 position,
                                    Visit visit) {
  const Axis &z = image.axes[0], &y = image.axes[1], &x = image.axes[2];
  const int64 left = split_off(position, x.windows) * x.stride - x.before;
  const int64 top = split_off(position, y.windows) * y.stride - y.before;
  const int64 front = position * z.stride - z.before;
  for (int64 a = 0, i = front; a < z.taps; a++, i += z.dilation)
    for (int64 b = 0, j = top; b < y.taps; b++, j += y.dilation)
      for (int64 c = 0, k = left; c < x.taps; c++, k += x.dilation) {
        const bool is_inside = i >= 0 && i < z.size && j >= 0 && j < y.size && k >= 0 && k < x.size;
        visit(is_inside ? plane[i * z.step + j * y.step + k * x.step] : Stored(0));
      }
}

struct Unfolding {
  Image image;
  int64 matrices, first, width;  // Which columns of each matrix, counted over all its samples.
  int64 channels, outputs;       // How many to unfold, and how many to start from their bias.
  int64 bias_step, out_pitch;
};

// Prepares both sides of `out += filters @ columns`. A row of `columns` is a channel's tap.
KERNEL unfold(const Unfolding s, const Stored* x, const Stored* bias, Stored* columns, Stored* out) {
  const Image& image = s.image;
  FOR_EACH_ITEM(item, s.matrices * (s.channels + s.outputs) * s.width) {
    int64 matrix = item;
    const int64 column = split_off(matrix, s.width), row = split_off(matrix, s.channels + s.outputs);
    if (row >= s.channels) {
      const int64 output = row - s.channels;
      out[(matrix * s.outputs + output) * s.out_pitch + column] = bias[output * s.bias_step];
      continue;
    }
    int64 sample = s.first + column;
    const int64 position = split_off(sample, image.positions());
    const Stored* plane = x + (matrix + sample) * image.sample_step + row * image.channel_step;
    Stored* target = columns + (matrix * s.channels + row) * image.taps() * s.width + column;
    visit_window(image, plane, position, [&](Stored element) {
      *target = element;
      target += s.width;
    });
  }
}

struct Direct {
  Image image;
  int64 outputs, group_outputs, group_channels, bias_step;
};

// The whole convolution, for groups with too few outputs to make a matrix.
KERNEL convolve(const Direct s, const Stored* x, const Stored* weight, const Stored* bias,
                Stored* out) {
  const Image& image = s.image;
  FOR_EACH_ITEM(item, image.samples * s.outputs * image.positions()) {
    int64 sample = item;
    const int64 position = split_off(sample, image.positions());
    const int64 output = split_off(sample, s.outputs);
    const int64 first = output / s.group_outputs * s.group_channels;
    const Stored* factor = weight + output * s.group_channels * image.taps();
    Wide total = 0;
    for (int64 channel = first; channel < first + s.group_channels; channel++)
      visit_window(image, x + sample * image.sample_step + channel * image.channel_step, position,
                   [&](Stored element) { total += Wide(element) * Wide(*factor++); });
    out[item] = Stored(bias ? total + Wide(bias[output * s.bias_step]) : total);
  }
}

struct Folding {
  Image image;  // The result, with the steps of the windows that are added to it.
  int64 tap_step, bias_step;
};

// Which window has its tap at `index`, or -1.
__device__ inline int64 window_at(const Axis& axis, int64 index, int64 tap) {
  int64 window = index + axis.before - tap * axis.dilation;
  return window >= 0 && !split_off(window, axis.stride) && window < axis.windows ? window : -1;
}

// The end of a transposed convolution: each element sums the windows that cover it.
KERNEL fold(const Folding s, Stored* out, const Wide* windows, const Stored* bias) {
  const Image& image = s.image;
  const Axis &z = image.axes[0], &y = image.axes[1], &x = image.axes[2];
  FOR_EACH_ITEM(item, image.samples * image.channels * z.size * y.size * x.size) {
    int64 sample = item;
    const int64 across = split_off(sample, x.size), down = split_off(sample, y.size);
    const int64 deep = split_off(sample, z.size), channel = split_off(sample, image.channels);
    const Wide* plane = windows + sample * image.sample_step + channel * image.channel_step;
    Wide total = 0;
    for (int64 a = 0, i, j, k; a < z.taps; a++)
      if ((i = window_at(z, deep, a)) >= 0)
        for (int64 b = 0; b < y.taps; b++)
          if ((j = window_at(y, down, b)) >= 0)
            for (int64 c = 0; c < x.taps; c++)
              if ((k = window_at(x, across, c)) >= 0)
                total += plane[((a * y.taps + b) * x.taps + c) * s.tap_step + i * z.step +
                               j * y.step + k * x.step];
    out[item] = Stored(bias ? total + Wide(bias[channel * s.bias_step]) : total);
  }
}
