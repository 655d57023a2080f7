//! RMS norm and RoPE. A few adjacent lanes of a warp share each row and hold it in registers, so
//! that it is read only once.

use cubecl::prelude::*;

/// How a row is divided among lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowSplit {
    /// The vectors in a row.
    pub vectors: usize,
    /// The lanes that share a row: a power of two, at most the warp size.
    pub lanes: usize,
    /// The most vectors that a lane holds.
    pub steps: usize,
}

impl RowSplit {
    pub fn new(vectors: usize, plane: usize) -> Self {
        let lanes = vectors.next_power_of_two().min(plane);
        Self {
            vectors,
            lanes,
            steps: vectors.div_ceil(lanes),
        }
    }
}

/// The sum of `value` over each aligned run of `lanes` lanes.
#[cube]
pub fn lane_sum(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut total = value;
    #[unroll]
    for bit in 0..comptime![lanes.ilog2()] {
        total += plane_shuffle_xor(total, 1u32 << bit);
    }
    total
}

/// The dot product of two vectors.
#[cube]
pub fn dot<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..a.vector_size() {
        total += a.extract(i) * b.extract(i);
    }
    total
}

/// Loads this lane's vectors of the row that begins at `start`, with zeros past the row's end.
#[cube]
fn load<E: Float, N: Size>(
    source: &[Vector<E, N>],
    start: usize,
    #[comptime] split: RowSplit,
) -> Array<Vector<f32, N>> {
    let mut part = Array::<Vector<f32, N>>::new(split.steps);
    #[unroll]
    for step in 0..split.steps {
        let column = UNIT_POS as usize % split.lanes + step * split.lanes;
        part[step] = Vector::new(0.0f32);
        if column < split.vectors {
            part[step] = Vector::cast_from(source[start + column]);
        }
    }
    part
}

/// Stores this lane's vector number `step` of the row that begins at `start`, if the row has it.
#[cube]
fn store<E: Float, N: Size>(
    out: &mut [Vector<E, N>],
    start: usize,
    step: usize,
    value: Vector<f32, N>,
    #[comptime] split: RowSplit,
) {
    let column = UNIT_POS as usize % split.lanes + step * split.lanes;
    if column < split.vectors {
        out[start + column] = Vector::cast_from(value);
    }
}

/// The mean of `a * b` over a row.
#[cube]
fn mean_product<N: Size>(
    a: &Array<Vector<f32, N>>,
    b: &Array<Vector<f32, N>>,
    #[comptime] split: RowSplit,
) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for step in 0..split.steps {
        total += dot::<N>(a[step], b[step]);
    }
    let size = a[0].vector_size();
    lane_sum(total, split.lanes) / comptime![(split.vectors * size) as f32]
}

/// Multiplies this lane's part of a row by `factor`, element by element.
#[cube]
fn multiply<N: Size>(
    x: &mut Array<Vector<f32, N>>,
    factor: &Array<Vector<f32, N>>,
    #[comptime] split: RowSplit,
) {
    #[unroll]
    for step in 0..split.steps {
        x[step] *= factor[step];
    }
}

/// This thread's row, and whether it may store. Threads past the end repeat the last row, because
/// every lane must take part in a sum.
#[cube]
fn own_row(rows: usize, #[comptime] split: RowSplit) -> (usize, bool) {
    let row = ABSOLUTE_POS / split.lanes;
    (row.min(rows - 1), row < rows)
}

/// Writes `x + delta` to `sum`, and its RMS norm to `normed`.
#[cube(launch_unchecked)]
pub fn add_rms_norm<E: Float, N: Size>(
    x: &[Vector<E, N>],
    delta: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    sum: &mut [Vector<E, N>],
    normed: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] split: RowSplit,
    #[define(E)] _dtype: ElemType,
) {
    let (row, inside) = own_row(x.len() / split.vectors, split);
    let start = row * split.vectors;
    let mut values = load::<E, N>(x, start, split);
    let added = load::<E, N>(delta, start, split);
    let scales = load::<E, N>(scale, 0, split);
    #[unroll]
    for step in 0..split.steps {
        // Rounded as stored, so that the backward pass sees the row that was normed.
        values[step] = Vector::cast_from(Vector::<E, N>::cast_from(values[step] + added[step]));
    }
    let inverse =
        Vector::new((mean_product::<N>(&values, &values, split) + epsilon).inverse_sqrt());
    if inside {
        #[unroll]
        for step in 0..split.steps {
            store::<E, N>(sum, start, step, values[step], split);
            store::<E, N>(
                normed,
                start,
                step,
                values[step] * inverse * scales[step],
                split,
            );
        }
    }
}

/// Turns `gradient`, already multiplied by the norm's scale, into that of the norm's input `x`.
/// `squares` is the row's mean of x² plus ε, and `product` its mean of x · gradient.
#[cube]
fn norm_input_gradient<N: Size>(
    gradient: &mut Array<Vector<f32, N>>,
    x: &Array<Vector<f32, N>>,
    squares: f32,
    product: f32,
    #[comptime] split: RowSplit,
) {
    let inverse = squares.inverse_sqrt();
    #[unroll]
    for step in 0..split.steps {
        gradient[step] = (gradient[step] - x[step] * Vector::new(product * inverse * inverse))
            * Vector::new(inverse);
    }
}

/// Writes `residual` plus the gradient of `x` to `out`, given `gradient` of the RMS norm of `x`.
#[cube(launch_unchecked)]
pub fn rms_norm_backward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    residual: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] split: RowSplit,
    #[define(E)] _dtype: ElemType,
) {
    let (row, inside) = own_row(x.len() / split.vectors, split);
    let start = row * split.vectors;
    let values = load::<E, N>(x, start, split);
    let mut grad_output = load::<E, N>(gradient, start, split);
    let skipped = load::<E, N>(residual, start, split);
    multiply::<N>(&mut grad_output, &load::<E, N>(scale, 0, split), split);
    let squares = mean_product::<N>(&values, &values, split) + epsilon;
    let product = mean_product::<N>(&values, &grad_output, split);
    norm_input_gradient::<N>(&mut grad_output, &values, squares, product, split);
    if inside {
        #[unroll]
        for step in 0..split.steps {
            store::<E, N>(out, start, step, grad_output[step] + skipped[step], split);
        }
    }
}

/// The compile-time shape of the RoPE kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeShape {
    pub queries: usize,
    pub keys: usize,
    /// How one half of a head is divided among lanes.
    pub half: RowSplit,
    /// Whether heads get an RMS norm first.
    pub normed: bool,
}

/// The two halves of a head, whose coordinates are rotated in pairs.
#[derive(CubeType)]
struct Halves<N: Size> {
    low: Array<Vector<f32, N>>,
    high: Array<Vector<f32, N>>,
}

#[cube]
impl<N: Size> Halves<N> {
    /// Reads one head. `head` is its index among all heads of all rows of `source`.
    fn read<E: Float>(
        source: &[Vector<E, N>],
        head: usize,
        #[comptime] half: RowSplit,
    ) -> Halves<N> {
        let start = 2 * head * half.vectors;
        Halves::<N> {
            low: load::<E, N>(source, start, half),
            high: load::<E, N>(source, start + half.vectors, half),
        }
    }

    /// Stores this lane's part of both halves of `head` in `out`.
    fn write<E: Float>(&self, out: &mut [Vector<E, N>], head: usize, #[comptime] half: RowSplit) {
        #[unroll]
        for step in 0..half.steps {
            store::<E, N>(out, 2 * head * half.vectors, step, self.low[step], half);
            store::<E, N>(
                out,
                (2 * head + 1) * half.vectors,
                step,
                self.high[step],
                half,
            );
        }
    }

    fn mean_product(&self, other: &Halves<N>, #[comptime] half: RowSplit) -> f32 {
        0.5f32
            * (mean_product::<N>(&self.low, &other.low, half)
                + mean_product::<N>(&self.high, &other.high, half))
    }

    /// Multiplies both halves by `factor`, and by `scales` element by element.
    fn scale(&mut self, scales: &Halves<N>, factor: f32, #[comptime] half: RowSplit) {
        #[unroll]
        for step in 0..half.steps {
            self.low[step] = self.low[step] * Vector::new(factor) * scales.low[step];
            self.high[step] = self.high[step] * Vector::new(factor) * scales.high[step];
        }
    }

    /// Applies RoPE, or its inverse if `direction` is −1. `angles` holds the cosines and the sines.
    fn rotate(&mut self, angles: &Halves<N>, direction: f32, #[comptime] half: RowSplit) {
        #[unroll]
        for step in 0..half.steps {
            let low = self.low[step];
            let high = self.high[step];
            let cos = angles.low[step];
            let sin = angles.high[step] * Vector::new(direction);
            self.low[step] = low * cos - high * sin;
            self.high[step] = high * cos + low * sin;
        }
    }
}

/// Writes the query and key heads of `qkv` to `out`, after the optional norm and RoPE.
#[cube(launch_unchecked)]
pub fn rope<E: Float, N: Size>(
    qkv: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    rope_table: &[Vector<f32, N>],
    positions: &[u32],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] shape: RopeShape,
    #[define(E)] _dtype: ElemType,
) {
    let half = comptime![shape.half];
    let heads = comptime![shape.queries + shape.keys];
    let (index, inside) = own_row(positions.len() * heads, half);
    let (row, head) = (index / heads, index % heads);
    let mut x = Halves::<N>::read::<E>(qkv, index + row * shape.keys, half);
    let angles = Halves::<N>::read::<f32>(rope_table, positions[row] as usize, half);
    if comptime![shape.normed] {
        let scales = Halves::<N>::read::<E>(scale, usize::cast_from(head >= shape.queries), half);
        let inverse = (x.mean_product(&x, half) + epsilon).inverse_sqrt();
        x.scale(&scales, inverse, half);
    }
    x.rotate(&angles, 1.0f32, half);
    if inside {
        x.write::<E>(out, index, half);
    }
}

/// Writes the gradient of `qkv` to `out`. A row of `gradient` has the gradients of q, k and v for
/// every *query* head, so the heads that share a key are summed here.
#[cube(launch_unchecked)]
pub fn rope_backward<E: Float, N: Size>(
    qkv: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    rope_table: &[Vector<f32, N>],
    positions: &[u32],
    gradient: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] shape: RopeShape,
    #[define(E)] _dtype: ElemType,
) {
    let half = comptime![shape.half];
    let heads = comptime![shape.queries + 2 * shape.keys];
    let queries_per_key = comptime![shape.queries / shape.keys];
    let (index, inside) = own_row(positions.len() * heads, half);
    let (row, head) = (index / heads, index % heads);
    let is_query = head < shape.queries;
    let is_value = head >= shape.queries + shape.keys;
    let first = row * 3 * shape.queries
        + select(
            is_query,
            head,
            shape.queries + (head - shape.queries) * queries_per_key,
        );
    let mut total = Halves::<N>::read::<E>(gradient, first, half);
    if !is_query {
        #[unroll]
        for other in 1..queries_per_key {
            let more = Halves::<N>::read::<E>(gradient, first + other, half);
            #[unroll]
            for step in 0..half.steps {
                total.low[step] += more.low[step];
                total.high[step] += more.high[step];
            }
        }
    }
    if inside && is_value {
        total.write::<E>(out, index, half);
    }
    total.rotate(
        &Halves::<N>::read::<f32>(rope_table, positions[row] as usize, half),
        -1.0f32,
        half,
    );
    if comptime![shape.normed] {
        // A value head's lanes only take part in the sums, so they read a key that is cached
        // anyway.
        let x = Halves::<N>::read::<E>(qkv, select(is_value, index - shape.keys, index), half);
        total.scale(
            &Halves::<N>::read::<E>(scale, usize::cast_from(!is_query), half),
            1.0f32,
            half,
        );
        let squares = x.mean_product(&x, half) + epsilon;
        let product = x.mean_product(&total, half);
        norm_input_gradient::<N>(&mut total.low, &x.low, squares, product, half);
        norm_input_gradient::<N>(&mut total.high, &x.high, squares, product, half);
    }
    if inside && !is_value {
        total.write::<E>(out, index, half);
    }
}
