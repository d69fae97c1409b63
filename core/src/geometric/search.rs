//! Searches for neighbours.

use super::{Edges, checks, parts, runs_of, tree::Forest};
use crate::{
    DType, PadMode, Result, Tensor,
    base::{Site, require},
    ir::graph::Neighbours,
};

/// The settings of a search. Points are compared in f32. One with a NaN has no neighbour, and is none.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SearchOptions {
    batch: Option<Tensor>,
    batch_y: Option<Tensor>,
    cosine: bool,
    self_loops: bool,
    max_neighbors: Option<usize>,
}

impl SearchOptions {
    /// The batch vector of `x`. No pair crosses examples.
    pub fn batch(self, batch: &Tensor) -> Self {
        Self { batch: Some(batch.clone()), ..self }
    }

    /// That of `y`, which a search with both needs too.
    pub fn batch_y(self, batch: &Tensor) -> Self {
        Self { batch_y: Some(batch.clone()), ..self }
    }

    /// Makes the distance 1 minus the cosine of the angle.
    pub fn cosine(self, cosine: bool) -> Self {
        Self { cosine, ..self }
    }

    /// Lets a point of a graph be its own neighbour.
    pub fn self_loops(self, self_loops: bool) -> Self {
        Self { self_loops, ..self }
    }

    /// The most that a search by radius gives for one query, by default 32. The nearest are kept.
    pub fn max_neighbors(self, count: usize) -> Self {
        Self { max_neighbors: Some(count), ..self }
    }
}

/// Pairs of points, grouped by query and nearest first. Ties go to the lower index.
#[derive(Clone, Debug)]
pub struct Pairs {
    /// For each query its neighbours, and then -1.
    table: Tensor,
    /// How many were asked for, which may be more than the table has room for.
    width: usize,
    neighbour_first: bool,
    /// How many were searched.
    points: usize,
}

impl Pairs {
    fn rows(&self, queries: Tensor, neighbours: Tensor) -> Result<Tensor> {
        let rows = if self.neighbour_first { [neighbours, queries] } else { [queries, neighbours] };
        Tensor::stack(&rows, 0)?.flatten(1, -1)
    }

    /// [2, queries * k], with -1 in both rows for a missing pair. It reads nothing back.
    pub fn padded(&self) -> Result<Tensor> {
        let (queries, found) = (self.table.shape()[0], self.table.shape()[1]);
        let neighbours = match found {
            0 => Tensor::full([queries, self.width], -1, DType::I32, self.table.device())?,
            _ if found == self.width => self.table.clone(),
            _ => self.table.pad((0, self.width - found), PadMode::Constant(-1.0))?,
        };
        let own = Tensor::arange(queries, self.table.device())?.unsqueeze(1)?;
        self.rows(neighbours.lt(0)?.where_cond(-1, own)?, neighbours)
    }

    /// From each neighbour to its query, with padding. Neither this nor its use reads anything back.
    pub fn edges(&self) -> Result<Edges> {
        let index = Self { neighbour_first: true, width: self.table.shape()[1], ..self.clone() }
            .padded()?;
        Edges::of_ends(
            [index.select(0, 0)?, index.select(0, 1)?],
            [self.points, self.table.shape()[0]],
        )
    }

    /// [2, pairs]. It reads back their number.
    pub async fn compact(&self) -> Result<Tensor> {
        let (device, width) = (self.table.device(), self.table.shape()[1]);
        let counts = self.table.ge(0)?.count(1, false)?;
        if counts.count((), false)?.item::<i32>().await? as usize == self.table.numel() {
            return Self { width, ..self.clone() }.padded();
        }
        let queries = counts.positions_by_count().await?;
        // How far a query's pairs move up, as the gaps before them close.
        let gaps = counts.rsub(width as i64)?;
        let moved = gaps.running_count()?.sub(gaps)?.pick(0, &queries)?;
        let places = Tensor::arange(queries.numel(), device)?.add(moved)?;
        self.rows(queries, self.table.flatten(0, -1)?.pick(0, &places)?)
    }
}

/// Indices of points.
#[derive(Clone, Debug)]
pub struct Picks {
    pub(super) indices: Tensor,
    /// If each place belongs to a point, none can be left out.
    pub(super) is_by_point: bool,
}

impl Picks {
    /// With -1 for one that is missing. It reads nothing back.
    pub fn padded(&self) -> Result<Tensor> {
        Ok(self.indices.clone())
    }

    /// With no -1. It reads back their number.
    pub async fn compact(&self) -> Result<Tensor> {
        let count = self.indices.ge(0)?.count((), false)?.item::<i32>().await? as usize;
        require!(
            !self.is_by_point || count == self.indices.numel(),
            "nearest",
            "{} points of x have no nearest: their example has no point in y, or they are not finite",
            self.indices.numel() - count
        );
        self.indices.narrow(0, 0, count)
    }
}

/// Unit vectors, whose squared distance is twice the cosine distance. A zero vector becomes one at
/// right angles to all on the other side.
fn directions(points: &Tensor, side: usize) -> Result<Tensor> {
    let largest = points.abs()?.amax(1, true)?;
    let (is_zero, scaled) = (largest.eq(0)?, points.div(largest)?);
    let unit = is_zero.where_cond(0, scaled.div(scaled.vector_norm(2.0, 1, true)?)?)?;
    let aside = is_zero.to_dtype(DType::F32)?.pad((side, 1 - side), PadMode::Constant(0.0))?;
    Tensor::cat(&[unit, aside], 1)
}

/// The bits of the largest squared distance below a radius.
fn bound_of(op: &'static str, radius: f64, cosine: bool) -> Result<i32> {
    require!(radius >= 0.0, op, "the radius is {}, and must be 0 or more", radius);
    let square = if cosine { 2.0 * radius } else { radius * radius };
    let rounded = square as f32;
    Ok(rounded.to_bits().cast_signed() - i32::from(f64::from(rounded) >= square))
}

/// Without `queries`, the points are their own.
fn search(
    op: &'static str,
    points: &Tensor,
    queries: Option<&Tensor>,
    k: usize,
    radius: Option<f64>,
    options: &SearchOptions,
) -> Result<Pairs> {
    let (is_graph, device) = (queries.is_none(), points.device());
    let (mut x, mut y) =
        (checks::points(op, points)?, checks::points(op, queries.unwrap_or(points))?);
    let (count, queries) = (x.shape()[0], y.shape()[0]);
    require!(
        x.shape()[1] == y.shape()[1] && x.device() == y.device(),
        op,
        "{x:?} and {y:?} must have as many coordinates, on one device"
    );
    require!(
        options.batch_y.is_some() == (options.batch.is_some() && !is_graph),
        op,
        "it takes {}",
        if is_graph { "no batch_y" } else { "a batch vector for both x and y, or for neither" }
    );
    require!(is_graph || !options.self_loops, op, "only a graph's search takes self_loops");
    require!(
        radius.is_some() || options.max_neighbors.is_none(),
        op,
        "only a search by radius takes max_neighbors"
    );
    let checked = |batch: &Option<Tensor>, len| {
        batch.as_ref().map(|it| checks::batch_vector(op, it, len, checks::MAX_EXAMPLES)).transpose()
    };
    let (batch, batch_y) = (checked(&options.batch, count)?, checked(&options.batch_y, queries)?);
    let bound = radius.map(|it| bound_of(op, it, options.cosine)).transpose()?;
    let found = k.min(count);
    require!(
        queries.saturating_mul(found) < 1 << 30,
        op,
        "{queries} queries with {found} neighbours each are too many pairs for a tensor"
    );
    if queries * found == 0 {
        let table = Tensor::zeros([queries, 0], DType::I32, device)?;
        return Ok(Pairs { table, width: k, neighbour_first: is_graph, points: count });
    }

    if options.cosine {
        (x, y) = (directions(&x, 0)?, directions(&y, 1)?);
    }
    let for_all = |value: i32| Tensor::full(queries, value, DType::I32, device);
    let [first, end] = match &batch {
        Some(batch) => runs_of(batch_y.as_ref().unwrap_or(batch), batch)?,
        None => [for_all(0)?, for_all(count as i32)?],
    };
    let skips = is_graph && !options.self_loops;
    let skipped = if skips { Tensor::arange(queries, device)? } else { for_all(-1)? };
    let bound = for_all(bound.unwrap_or(f32::INFINITY.to_bits().cast_signed()))?;
    let mut limits = [first, end, skipped, bound, for_all(-1)?, for_all(-1)?];
    let forest = Forest::new(op, (&x, batch.as_ref()), (&y, batch_y.as_ref().or(batch.as_ref())))?;
    let (y, mut rounds) = (y.contiguous()?, Vec::new());
    for (_, k) in parts(found, Neighbours::MAX_K) {
        let next = forest.search(&y, k, &limits)?;
        let last = next.select(1, -1)?;
        (limits[4], limits[5]) = (last.select(1, 0)?, last.select(1, 1)?);
        rounds.push(next.select(2, 1)?);
    }
    Ok(Pairs {
        table: Tensor::cat(&rounds, 1)?,
        width: k,
        neighbour_first: is_graph,
        points: count,
    })
}

/// For each of the points `y`, the `k` nearest of `x`. Row 0 of the pairs indexes `y`, and row 1 `x`.
#[track_caller]
pub fn knn(x: &Tensor, y: &Tensor, k: usize, options: &SearchOptions) -> Result<Pairs> {
    let _site = Site::enter("knn");
    search("knn", x, Some(y), k, None, options)
}

/// The `k` nearest of each point. The rows of the pairs are the neighbours and the centres.
#[track_caller]
pub fn knn_graph(x: &Tensor, k: usize, options: &SearchOptions) -> Result<Pairs> {
    let _site = Site::enter("knn_graph");
    search("knn_graph", x, None, k, None, options)
}

/// Like [`knn`], for the points that are less than `r` away.
#[track_caller]
pub fn radius(x: &Tensor, y: &Tensor, r: f64, options: &SearchOptions) -> Result<Pairs> {
    let _site = Site::enter("radius");
    search("radius", x, Some(y), options.max_neighbors.unwrap_or(32), Some(r), options)
}

/// Like [`knn_graph`], for the points that are less than `r` away.
#[track_caller]
pub fn radius_graph(x: &Tensor, r: f64, options: &SearchOptions) -> Result<Pairs> {
    let _site = Site::enter("radius_graph");
    search("radius_graph", x, None, options.max_neighbors.unwrap_or(32), Some(r), options)
}

/// For each of the points `x`, the nearest of `y`. If its example has none, the padded form has -1
/// and the compact one is an error.
#[track_caller]
pub fn nearest(x: &Tensor, y: &Tensor, options: &SearchOptions) -> Result<Picks> {
    let _site = Site::enter("nearest");
    let (batch, batch_y) = (options.batch_y.clone(), options.batch.clone());
    let pairs =
        search("nearest", y, Some(x), 1, None, &SearchOptions { batch, batch_y, ..*options })?;
    Ok(Picks { indices: pairs.padded()?.select(0, 1)?, is_by_point: true })
}
