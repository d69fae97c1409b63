//! PointNet++ (Qi et al., 2017), for clouds of one size.

use coracle::{
    Device, Result, Tensor,
    geometric::{Aggregation, FpsOptions, PointConv, SearchOptions, fps, global_pool, radius},
    nn::{Layer, LayerNorm, Linear, Module, Sequential},
};

/// A level keeps one point in so many.
const THINNING: usize = 4;
const NEIGHBOURS: usize = 16;

fn mlp(widths: &[usize], device: &Device) -> Result<Sequential> {
    widths.windows(2).try_fold(Sequential::new(), |layers, it| {
        let (linear, norm) = (Linear::new(it[0], it[1], device)?, LayerNorm::new(it[1], device)?);
        Ok(layers.then(linear).then(norm).then_apply(Tensor::relu))
    })
}

/// The points of several clouds, one cloud after another.
struct Level {
    points: Tensor,
    features: Option<Tensor>,
    batch: Tensor,
}

/// Samples centres, and sums up the points around each.
#[derive(Module)]
struct Abstraction {
    conv: PointConv,
    radius: f64,
}

impl Abstraction {
    fn new(widths: &[usize], radius: f64, device: &Device) -> Result<Self> {
        Ok(Self { conv: PointConv::new(mlp(widths, device)?, Sequential::new()), radius })
    }

    fn forward(&self, level: &Level, clouds: usize) -> Result<Level> {
        let (Level { points, features, batch }, count) = (level, level.points.size(0)?);
        let picks = fps(
            points,
            1.0 / THINNING as f64,
            &FpsOptions::default().batch(batch).examples(clouds),
        )?;
        // No cloud's share is rounded up, so the rest is padding.
        let picks = picks.padded()?.narrow(0, 0, count / THINNING)?;
        let (centres, centre_batch) =
            (points.index_select(0, &picks)?, batch.index_select(0, &picks)?);
        let options =
            SearchOptions::default().batch(batch).batch_y(&centre_batch).max_neighbors(NEIGHBOURS);
        let edges = radius(points, &centres, self.radius, &options)?.edges()?;
        let features = Some(self.conv.forward(features.as_ref(), points, &centres, &edges)?);
        Ok(Level { points: centres, features, batch: centre_batch })
    }
}

#[derive(Module)]
pub struct PointNet {
    levels: [Abstraction; 2],
    global: Sequential,
    head: Sequential,
}

impl PointNet {
    pub fn new(classes: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            levels: [
                Abstraction::new(&[3, 16, 32], 0.5, device)?,
                Abstraction::new(&[32 + 3, 32, 64], 1.0, device)?,
            ],
            global: mlp(&[64 + 3, 128], device)?,
            head: mlp(&[128, 64], device)?.then(Linear::new(64, classes, device)?),
        })
    }

    /// The logits of each cloud, and then the centres of each level.
    pub fn forward(&self, points: &Tensor, clouds: usize) -> Result<Vec<Tensor>> {
        let batch = Tensor::arange(clouds, points.device())?
            .repeat_interleave(points.size(0)? / clouds, 0)?;
        let first = self.levels[0]
            .forward(&Level { points: points.clone(), features: None, batch }, clouds)?;
        let last = self.levels[1].forward(&first, clouds)?;
        let inputs: Vec<_> = last.features.iter().chain([&last.points]).collect();
        let summary = self.global.forward(&Tensor::cat(&inputs, 1)?)?;
        let logits =
            self.head.forward(&global_pool(&summary, &last.batch, clouds, Aggregation::Max)?)?;
        Ok(vec![logits, first.points, last.points])
    }
}
