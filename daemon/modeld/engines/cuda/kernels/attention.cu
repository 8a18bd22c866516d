// softmax(scale * query key' + mask) value, for heads of 64. The output has a row for each query, with its heads side by side.
//
// A block takes 16 queries of one head. Its warps divide the keys, and their partial softmaxes meet in shared memory.

constexpr unsigned HEADS = COLUMNS / 64, GROUPS = ceil_div(KEY_COUNT, 16), WARP_GROUPS = ceil_div(GROUPS, THREADS / 32);
constexpr unsigned WARPS = ceil_div(GROUPS, WARP_GROUPS);

struct Partial {
  float mixed[64], peak, total, padding;
};

template <class F> DEVICE float over_quad(float x, F combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// `constants` is the scale, and then the mask.
template <class... P>
DEVICE void run(unsigned block, unsigned thread, void*, half* output, const half* query, const half* key,
                const half* value, const float* constants, P... pointers) {
  const Operands operands{pointers...};
  const unsigned head = block % HEADS, top = block / HEADS * 16, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const auto partials = reinterpret_cast<Partial(*)[16]>(shared);
  const auto query_row = [&](unsigned lower) { return least(top + 8 * lower + g, ROWS - 1); };
  const auto key_row = [&](unsigned offset) { return head * KEY_COUNT + least(16 * WARP_GROUPS * warp + offset, KEY_COUNT - 1); };

  // As tensor cores leave them: [8 keys][2 * lower row + odd key].
  float masks[2 * WARP_GROUPS][4], scores[2 * WARP_GROUPS][4] = {};
  COUNT(j, 2 * WARP_GROUPS) COUNT(i, 4) {
    const unsigned column = 16 * WARP_GROUPS * warp + 8 * j + 2 * t + i % 2;
    masks[j][i] = column < KEY_COUNT ? constants[1 + query_row(i / 2) * KEY_COUNT + column] : -__int_as_float(0x7f800000);
  }
  const float scale = constants[0];
  wait_for_previous();

  if (warp < WARPS) {
    uint4 q[2][2], k[2 * WARP_GROUPS][2], v[WARP_GROUPS][4];
    COUNT(i, 2) COUNT(step, 2) q[i][step] = load16(query + queries_at(head * ROWS + query_row(i), 32 * step + 8 * t));
    COUNT(j, 2 * WARP_GROUPS) COUNT(step, 2) k[j][step] = load16(key + keys_at(key_row(8 * j + g), 32 * step + 8 * t));
    COUNT(j, WARP_GROUPS) COUNT(i, 4) v[j][i] = load16(value + values_at(key_row(16 * j + i / 2 * 8 + 2 * t + i % 2), 8 * g));
    COUNT(j, 2 * WARP_GROUPS) COUNT(step, 2) mma32(scores[j], q[0][step], q[1][step], k[j][step]);

    COUNT(lower, 2) {
      float peak = -1e30f, total = 0;  // finite, because all of a warp's keys may be masked
      COUNT(j, 2 * WARP_GROUPS) COUNT(odd, 2) {
        float& score = scores[j][2 * lower + odd];
        peak = fmaxf(peak, score = score * scale + masks[j][2 * lower + odd]);
      }
      peak = over_quad(peak, [](float a, float b) { return fmaxf(a, b); });
      COUNT(j, 2 * WARP_GROUPS) COUNT(odd, 2) {
        float& score = scores[j][2 * lower + odd];
        total += score = __expf(score - peak);
      }
      partials[warp][8 * lower + g].peak = peak;
      partials[warp][8 * lower + g].total = over_quad(total, [](float a, float b) { return a + b; });
    }

    // A lane holds features 8g to 8g + 7 of its keys, so product n is of every eighth feature, starting from n.
    COUNT(n, 8) {
      float c[4] = {};
      COUNT(j, WARP_GROUPS) {
        const auto word = [&](unsigned i) { return n < 2 ? v[j][i].x : n < 4 ? v[j][i].y : n < 6 ? v[j][i].z : v[j][i].w; };
        const float *near = scores[2 * j], *far = scores[2 * j + 1];
        const unsigned halves = n % 2 ? 0x7632 : 0x5410;
        mma(c, pack(near[0], near[1]), pack(near[2], near[3]), pack(far[0], far[1]), pack(far[2], far[3]),
            __byte_perm(word(0), word(1), halves), __byte_perm(word(2), word(3), halves));
      }
      COUNT(i, 4) partials[warp][i / 2 * 8 + g].mixed[16 * t + i % 2 * 8 + n] = c[i];
    }
  }
  __syncthreads();

  COUNT(round, 16 * 64 / THREADS) {
    const unsigned down = (round * THREADS + thread) / 64, feature = thread % 64, column = 64 * head + feature;
    if (top + down >= ROWS) continue;
    float peak = -1e30f, total = 0, mixed = 0;
    COUNT(other, WARPS) peak = fmaxf(peak, partials[other][down].peak);
    COUNT(other, WARPS) {
      const Partial& theirs = partials[other][down];
      const float weight = __expf(theirs.peak - peak);
      total += weight * theirs.total, mixed += weight * theirs.mixed[feature];
    }
    Terms terms;
    fetch_constants(terms, operands, top + down, column);
    fetch_results(terms, operands, top + down, column);
    output[(top + down) * COLUMNS + column] = __float2half(finish(mixed / total, terms));
  }
}
