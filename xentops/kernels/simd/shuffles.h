// What moves values between lanes: permutations, reductions and the transpose.
#pragma once
#include "masks.h"

namespace xo {

// Lane i of the result is lane order[i] % LANES of a; `order` holds integers.
XO_INLINE Vec permute(Vec a, Vec order) {
#if defined(__clang__)
    Raw picked;
    Ints lanes = (Ints)order.v & (LANES - 1);
    XO_EACH_LANE(i) picked[i] = a.v[lanes[i]];
    return picked;
#else
    return __builtin_shuffle(a.v, (Ints)order.v);
#endif
}

// Lanes of a (numbered from 0) and b (from LANES), in the order given.
template <size_t... I> XO_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
    return __builtin_shufflevector(a.v, b.v, I...);
#else
    return __builtin_shuffle(a.v, b.v, Ints{I...});
#endif
}

// Swap a's odd groups of S lanes with b's even ones: one step of a transpose.
template <int S, size_t... I> XO_INLINE void exchange(Vec& a, Vec& b, std::index_sequence<I...>) {
    Vec low = shuffle<(I & S ? LANES + I - S : I)...>(a, b);
    b = shuffle<(I & S ? LANES + I : I + S)...>(a, b);
    a = low;
}

// Reduce each of LANES vectors pairwise; lane i of the result belongs to vector i. Destroys v.
template <bool MAX, int S = LANES / 2> XO_INLINE Vec reduce_each(Vec* v) {
    if constexpr (S == 0) return v[0];
    else {
        XO_EACH_LANE(i) if (i < S) {
            Vec a = v[i], b = v[i + S];
            exchange<S>(a, b, EachLane());
            v[i] = MAX ? larger(a, b) : a + b;
        }
        return reduce_each<MAX, S / 2>(v);
    }
}

// The order of the steps is free; the right one lets the compiler drop work on unused vectors.
template <bool WIDE_FIRST, int S = LANES / 2> XO_INLINE void transpose(Vec* v) {
    if constexpr (S > 0) {
        if (!WIDE_FIRST) transpose<WIDE_FIRST, S / 2>(v);
        XO_EACH_LANE(i) if (!(i & S)) exchange<S>(v[i], v[i + S], EachLane());
        if (WIDE_FIRST) transpose<WIDE_FIRST, S / 2>(v);
    }
}

// One side of a transpose: `count` runs, each as long as the other side's count.
struct Runs {
    real* at;
    ptrdiff_t pitch, count;
    bool whole;  // a whole vector may be moved for each
};

// Keeps GCC from loading a vector once per use, and from spilling one address per lane.
XO_INLINE void pin(Vec& a, real*& p) {
#if defined(__AVX2__)
    asm("" : "+v"(a.v), "+r"(p));
#endif
}

// Both counts are at most LANES. That of `to` when gathering, or else of `from`, is at most N.
template <bool GATHER, int N> XO_INLINE void transpose_block(Runs from, Runs to) {
    Vec v[LANES];
    XO_EACH_LANE(i) {
        if (i >= from.count || (!GATHER && i >= N)) v[i] = 0.0;
        else v[i] = from.whole ? load(from.at) : load_first(from.at, to.count, 0.0);
        if (GATHER) pin(v[i], from.at);
        from.at += from.pitch;
    }
    transpose<GATHER>(v);
    XO_EACH_LANE(i) {
        if (i < to.count && (!GATHER || i < N))
            to.whole ? store(to.at, v[i]) : store_first(to.at, from.count, v[i]);
        if (!GATHER) pin(v[i], to.at);
        to.at += to.pitch;
    }
}

// Transpose `runs` runs of n values, both at most LANES, touching nothing else on either side.
XO_INLINE void transpose_exactly(
    const real* from, ptrdiff_t pitch, real* to, ptrdiff_t to_pitch, ptrdiff_t runs, ptrdiff_t n
) {
    transpose_block<true, LANES>(
        {(real*)from, pitch, runs, n == LANES}, {to, to_pitch, n, runs == LANES});
}

// Between N vectors that hold LANES items of N values, and N vectors of one value from each item.
// Result J takes its lanes from source K and those after it.
template <bool GATHER, int N, int J, int K = 1, size_t... I>
XO_INLINE Vec regrouped(const Vec* v, Vec so_far, std::index_sequence<I...> lanes) {
    constexpr auto pick = [](size_t i) {
        size_t from = GATHER ? i * N + J : (J * LANES + i) % N * LANES + (J * LANES + i) / N;
        return from / LANES == K ? LANES + from % LANES : K == 1 ? from % LANES : i;
    };
    if constexpr (K == N) return so_far;
    else return regrouped<GATHER, N, J, K + 1>(v, shuffle<pick(I)...>(so_far, v[K]), lanes);
}

// Very short items that lie end to end need fewer shuffles than a transpose has.
template <bool GATHER, size_t... J>
XO_INLINE void move_packed(real* memory, real* lines, ptrdiff_t step, std::index_sequence<J...>) {
    constexpr int N = sizeof...(J);
    Vec v[N] = {load(GATHER ? memory + J * LANES : lines + J * step)...};
    Vec moved[N] = {regrouped<GATHER, N, J>(v, v[0], EachLane())...};
    (store(GATHER ? lines + J * step : memory + J * LANES, moved[J]), ...);
}

// Transpose between any number of items in memory, each a run of n <= LANES values, and n lines
// that are padded to whole vectors. N rises to about n, so that short items cost less.
template <bool GATHER, int N = 2>
static void move_transposed(
    real* memory, ptrdiff_t pitch, ptrdiff_t items, real* lines, ptrdiff_t step, ptrdiff_t n
) {
    constexpr int NEXT = N + (N < 6 ? 1 : 2);
    if constexpr (N < LANES)
        if (n > N) return move_transposed<GATHER, NEXT>(memory, pitch, items, lines, step, n);

    auto advance = [&] { items -= LANES, memory += LANES * pitch, lines += LANES; };
    auto move = [&](ptrdiff_t count, bool whole) __attribute__((always_inline)) {
        Runs outside{memory, pitch, count, whole}, inside{lines, step, n, true};
        transpose_block<GATHER, N>(GATHER ? outside : inside, GATHER ? inside : outside);
    };
    if constexpr (N <= 6)
        for (; pitch == N && n == N && items >= LANES; advance())
            move_packed<GATHER>(memory, lines, step, std::make_index_sequence<N>());
    // Partial moves are slow before AVX-512. A whole one may run on into the next item, if that is
    // only read, or written next.
    bool may_overrun = GATHER ? pitch > 0 : pitch == n;
    ptrdiff_t reach = n == LANES ? 0 : may_overrun ? LANES / pitch + 1 : items;
    for (; items - reach >= LANES && (BYTES < 64 || N == LANES); advance()) move(LANES, true);
    for (; items >= LANES; advance()) move(LANES, false);
    if (items) move(items, false);
}

}  // namespace xo
