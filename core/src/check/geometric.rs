//! Checks of the kernels for graphs and point clouds.

use super::case::{Case, Data, Sample, dot, noise};
use crate::{
    Device, Result, Tensor,
    autograd::grad,
    geometric::{Aggregation, Edges, FpsOptions, SearchOptions, fps, knn},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("nearest neighbours", neighbours),
        Case::new("farthest points", farthest),
        Case::new("message passing", messages),
    ]
}

fn square_between(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

fn neighbours(on: &Device) -> Result<Sample> {
    let (points, queries) = (Data::random(&[200, 3], 1), Data::random(&[70, 3], 2));
    let nearest = |query: &[f64]| {
        let mut all: Vec<_> = points.rows().map(|it| square_between(it, query)).zip(0..).collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().take(5).map(|(_, index): (f64, u32)| f64::from(index))
    };
    let pairs = knn(&points.on(on)?, &queries.on(on)?, 5, &SearchOptions::default())?;
    Sample::of(pairs.padded()?.select(0, 1)?, queries.rows().flat_map(nearest))
}

fn farthest(on: &Device) -> Result<Sample> {
    let data = Data::random(&[400, 3], 1);
    let (points, mut picks) = (data.rows().collect::<Vec<_>>(), vec![0]);
    while picks.len() < 25 {
        let to_picks = |at: usize| {
            picks.iter().map(|&it| square_between(points[it], points[at])).fold(f64::MAX, f64::min)
        };
        picks.extend((0..400).rev().max_by(|&a, &b| to_picks(a).total_cmp(&to_picks(b))));
    }
    let found = fps(&data.on(on)?, 0.0625, &FpsOptions::default())?.padded()?;
    Sample::of(found, picks.into_iter().map(|it| it as f64))
}

/// The sums at the targets, and their gradient for the weights.
fn messages(on: &Device) -> Result<Sample> {
    let (x, weights) = (Data::random(&[9, 5], 1), Data::random(&[40], 2));
    let index: Vec<_> = noise(3).map(|it| (it % 9) as i32).take(80).collect();
    let row = |end: usize| &x[index[end] as usize * 5..][..5];
    let mut wanted = vec![0.0; x.len()];
    for (edge, column) in (0..40 * 5).map(|it| (it / 5, it % 5)) {
        wanted[index[40 + edge] as usize * 5 + column] += weights[edge] * row(edge)[column];
    }
    wanted.extend((0..40).map(|edge| dot(row(edge), row(40 + edge))));

    let edges = Edges::new(&Tensor::from_slice(&index, [2, 40], on)?, 9)?;
    let (x, weights) = (x.on(on)?, weights.on(on)?.with_grad()?);
    let sums = edges.propagate(&x, Some(&weights), Aggregation::Sum)?;
    let slopes = grad(&sums.mul(&x)?.sum((), false)?, &[&weights])?.remove(0);
    Ok(Sample(vec![sums, slopes], wanted))
}
