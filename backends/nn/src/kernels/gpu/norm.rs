//! RMS norms and the rotation of heads. A few neighbouring lanes of a plane share each row and
//! hold it in registers, so that it is read once.

use cubecl::prelude::*;

/// How a row is spread over lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    /// The vectors in a row.
    pub vectors: usize,
    /// A power of two, no more than the device's plane size.
    pub lanes: usize,
    /// The most vectors that a lane holds.
    pub steps: usize,
}

impl Spread {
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

#[cube]
pub fn dot<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..a.vector_size() {
        total += a.extract(i) * b.extract(i);
    }
    total
}

/// This lane's vectors of the row that starts at `start`; zeros past its end.
#[cube]
fn load<E: Float, N: Size>(
    source: &[Vector<E, N>],
    start: usize,
    #[comptime] spread: Spread,
) -> Array<Vector<f32, N>> {
    let mut part = Array::<Vector<f32, N>>::new(spread.steps);
    #[unroll]
    for step in 0..spread.steps {
        let column = UNIT_POS as usize % spread.lanes + step * spread.lanes;
        part[step] = Vector::new(0.0f32);
        if column < spread.vectors {
            part[step] = Vector::cast_from(source[start + column]);
        }
    }
    part
}

#[cube]
fn store<E: Float, N: Size>(
    out: &mut [Vector<E, N>],
    start: usize,
    step: usize,
    value: Vector<f32, N>,
    #[comptime] spread: Spread,
) {
    let column = UNIT_POS as usize % spread.lanes + step * spread.lanes;
    if column < spread.vectors {
        out[start + column] = Vector::cast_from(value);
    }
}

/// The mean of `a * b` over a row.
#[cube]
fn mean_product<N: Size>(
    a: &Array<Vector<f32, N>>,
    b: &Array<Vector<f32, N>>,
    #[comptime] spread: Spread,
) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for step in 0..spread.steps {
        total += dot::<N>(a[step], b[step]);
    }
    let size = a[0].vector_size();
    lane_sum(total, spread.lanes) / comptime![(spread.vectors * size) as f32]
}

#[cube]
fn multiply<N: Size>(
    x: &mut Array<Vector<f32, N>>,
    factor: &Array<Vector<f32, N>>,
    #[comptime] spread: Spread,
) {
    #[unroll]
    for step in 0..spread.steps {
        x[step] *= factor[step];
    }
}

/// The row of this thread. Threads past the end repeat the last, since every lane must take part
/// in a sum, and must not store.
#[cube]
fn own_row(rows: usize, #[comptime] spread: Spread) -> (usize, bool) {
    let row = ABSOLUTE_POS / spread.lanes;
    (row.min(rows - 1), row < rows)
}

#[cube(launch_unchecked)]
pub fn add_norm<E: Float, N: Size>(
    x: &[Vector<E, N>],
    delta: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    sum: &mut [Vector<E, N>],
    normed: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] spread: Spread,
    #[define(E)] _dtype: ElemType,
) {
    let (row, inside) = own_row(x.len() / spread.vectors, spread);
    let start = row * spread.vectors;
    let mut values = load::<E, N>(x, start, spread);
    let added = load::<E, N>(delta, start, spread);
    let scales = load::<E, N>(scale, 0, spread);
    #[unroll]
    for step in 0..spread.steps {
        // Rounded as stored, so that the backward pass sees the row that was normed.
        values[step] = Vector::cast_from(Vector::<E, N>::cast_from(values[step] + added[step]));
    }
    let inverse =
        Vector::new((mean_product::<N>(&values, &values, spread) + epsilon).inverse_sqrt());
    if inside {
        #[unroll]
        for step in 0..spread.steps {
            store::<E, N>(sum, start, step, values[step], spread);
            store::<E, N>(
                normed,
                start,
                step,
                values[step] * inverse * scales[step],
                spread,
            );
        }
    }
}

/// Turns `gradient`, already multiplied by the norm's scale, into that of the norm's input `x`.
/// `squares` and `product` are the row's means of x² and of x · gradient.
#[cube]
fn through_norm<N: Size>(
    gradient: &mut Array<Vector<f32, N>>,
    x: &Array<Vector<f32, N>>,
    squares: f32,
    product: f32,
    #[comptime] spread: Spread,
) {
    let inverse = squares.inverse_sqrt();
    #[unroll]
    for step in 0..spread.steps {
        gradient[step] = (gradient[step] - x[step] * Vector::new(product * inverse * inverse))
            * Vector::new(inverse);
    }
}

#[cube(launch_unchecked)]
pub fn norm_backward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    gradient: &[Vector<E, N>],
    residual: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] spread: Spread,
    #[define(E)] _dtype: ElemType,
) {
    let (row, inside) = own_row(x.len() / spread.vectors, spread);
    let start = row * spread.vectors;
    let values = load::<E, N>(x, start, spread);
    let mut above = load::<E, N>(gradient, start, spread);
    let skipped = load::<E, N>(residual, start, spread);
    multiply::<N>(&mut above, &load::<E, N>(scale, 0, spread), spread);
    let squares = mean_product::<N>(&values, &values, spread) + epsilon;
    let product = mean_product::<N>(&values, &above, spread);
    through_norm::<N>(&mut above, &values, squares, product, spread);
    if inside {
        #[unroll]
        for step in 0..spread.steps {
            store::<E, N>(out, start, step, above[step] + skipped[step], spread);
        }
    }
}

/// The shape of the rotation kernels. `half` spreads one half of a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rotary {
    pub queries: usize,
    pub keys: usize,
    pub half: Spread,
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
    /// Reads the head with this index, counted through all of `source`.
    fn read<E: Float>(source: &[Vector<E, N>], head: usize, #[comptime] half: Spread) -> Halves<N> {
        let start = 2 * head * half.vectors;
        Halves::<N> {
            low: load::<E, N>(source, start, half),
            high: load::<E, N>(source, start + half.vectors, half),
        }
    }

    fn write<E: Float>(&self, out: &mut [Vector<E, N>], head: usize, #[comptime] half: Spread) {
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

    fn mean_product(&self, other: &Halves<N>, #[comptime] half: Spread) -> f32 {
        0.5f32
            * (mean_product::<N>(&self.low, &other.low, half)
                + mean_product::<N>(&self.high, &other.high, half))
    }

    fn scale(&mut self, scales: &Halves<N>, factor: f32, #[comptime] half: Spread) {
        #[unroll]
        for step in 0..half.steps {
            self.low[step] = self.low[step] * Vector::new(factor) * scales.low[step];
            self.high[step] = self.high[step] * Vector::new(factor) * scales.high[step];
        }
    }

    /// `angles` holds the cosines and the sines.
    fn rotate(&mut self, angles: &Halves<N>, direction: f32, #[comptime] half: Spread) {
        #[unroll]
        for step in 0..half.steps {
            let (low, high) = (self.low[step], self.high[step]);
            let (cos, sin) = (angles.low[step], angles.high[step] * Vector::new(direction));
            self.low[step] = low * cos - high * sin;
            self.high[step] = high * cos + low * sin;
        }
    }
}

/// Norms and rotates the query and key heads of `qkv`.
#[cube(launch_unchecked)]
pub fn rotate<E: Float, N: Size>(
    qkv: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    rotations: &[Vector<f32, N>],
    positions: &[u32],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] shape: Rotary,
    #[define(E)] _dtype: ElemType,
) {
    let half = comptime![shape.half];
    let heads = comptime![shape.queries + shape.keys];
    let (index, inside) = own_row(positions.len() * heads, half);
    let (row, head) = (index / heads, index % heads);
    let mut x = Halves::<N>::read::<E>(qkv, index + row * shape.keys, half);
    let angles = Halves::<N>::read::<f32>(rotations, positions[row] as usize, half);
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

/// The gradient of `qkv`. A row of `gradient` has those of q, k and v for every *query* head, so
/// the heads that share a key are summed here.
#[cube(launch_unchecked)]
pub fn rotate_backward<E: Float, N: Size>(
    qkv: &[Vector<E, N>],
    scale: &[Vector<E, N>],
    rotations: &[Vector<f32, N>],
    positions: &[u32],
    gradient: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    epsilon: f32,
    #[comptime] shape: Rotary,
    #[define(E)] _dtype: ElemType,
) {
    let half = comptime![shape.half];
    let heads = comptime![shape.queries + 2 * shape.keys];
    let sharing = comptime![shape.queries / shape.keys];
    let (index, inside) = own_row(positions.len() * heads, half);
    let (row, head) = (index / heads, index % heads);
    let is_query = head < shape.queries;
    let is_value = head >= shape.queries + shape.keys;
    let first = row * 3 * shape.queries
        + select(
            is_query,
            head,
            shape.queries + (head - shape.queries) * sharing,
        );
    let mut total = Halves::<N>::read::<E>(gradient, first, half);
    if !is_query {
        #[unroll]
        for other in 1..sharing {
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
        &Halves::<N>::read::<f32>(rotations, positions[row] as usize, half),
        -1.0f32,
        half,
    );
    if comptime![shape.normed] {
        // A value head only keeps its lanes in step, so it reads a key that is cached anyway.
        let x = Halves::<N>::read::<E>(qkv, select(is_value, index - shape.keys, index), half);
        total.scale(
            &Halves::<N>::read::<E>(scale, usize::cast_from(!is_query), half),
            1.0f32,
            half,
        );
        let squares = x.mean_product(&x, half) + epsilon;
        let product = x.mean_product(&total, half);
        through_norm::<N>(&mut total.low, &x.low, squares, product, half);
        through_norm::<N>(&mut total.high, &x.high, squares, product, half);
    }
    if inside && !is_value {
        total.write::<E>(out, index, half);
    }
}
