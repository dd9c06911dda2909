// Padding with an array's own elements. An axis has a window for each element of the result.

enum { REFLECT, REPLICATE, CIRCULAR };  // As in padding.py.

// Splits the index along the last axis off a flat one, and gives the offset of its source.
__device__ inline int64 source_of(const Axis& axis, int64& rest) {
  int64 at = split_off(rest, axis.windows) - axis.before;
  const int64 last = axis.size - 1;
  if (MODE == REFLECT) at = last - abs(last - abs(at));
  if (MODE == REPLICATE) at = min(max(at, 0LL), last);
  if (MODE == CIRCULAR) at += at < 0 ? axis.size : at > last ? -axis.size : 0;
  return at * axis.step;
}

KERNEL pad(const Image image, const Stored* x, Stored* out) {
  FOR_EACH_ITEM(item, image.samples * image.channels * image.positions()) {
    int64 sample = item, offset = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) offset += source_of(image.axes[axis], sample);
    offset += split_off(sample, image.channels) * image.channel_step;
    out[item] = x[offset + sample * image.sample_step];
  }
}
