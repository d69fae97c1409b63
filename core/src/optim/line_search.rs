//! Finds a step that meets the strong Wolfe conditions, as in section 3.5 of Nocedal and Wright.
//!
//! It is told of one point after another, and answers with the next step to try.

/// The share of the first slope that a step must realise, and that which its own slope may keep.
const DECREASE: f64 = 1e-4;
const CURVATURE: f64 = 0.9;

/// A point on the line.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub step: f64,
    pub loss: f64,
    pub slope: f64,
}

/// Where the cubic through two points is lowest, within bounds. Their middle stands in if it has no such place.
fn cubic_minimum(a: Probe, b: Probe, [low, high]: [f64; 2]) -> f64 {
    let bend = a.slope + b.slope - 3.0 * (a.loss - b.loss) / (a.step - b.step);
    let root = (bend * bend - a.slope * b.slope).sqrt().copysign(b.step - a.step);
    let place =
        b.step - (b.step - a.step) * (b.slope + root - bend) / (b.slope - a.slope + 2.0 * root);
    if place.is_finite() { place.clamp(low, high) } else { (low + high) / 2.0 }
}

pub(super) struct LineSearch {
    start: Probe,
    /// The lowest so far that lowers the loss enough.
    best: Probe,
    /// Once there is one, a minimum lies between it and the best.
    beyond: Option<Probe>,
    /// Points that are nearer to each other count as the same.
    resolution: f64,
}

impl LineSearch {
    pub fn new(start: Probe, resolution: f64) -> Self {
        Self { start, best: start, beyond: None, resolution }
    }

    /// Whether the point is the best so far, and the next step to try unless the search is over.
    pub fn tell(&mut self, probe: Probe) -> (bool, Option<f64>) {
        let (start, before) = (self.start, self.best);
        // A loss that is NaN is no better, so the search comes back from there.
        let is_better = probe.loss <= start.loss + DECREASE * probe.step * start.slope
            && probe.loss < before.loss
            && probe.slope.is_finite();
        if !is_better {
            self.beyond = Some(probe);
        } else if probe.slope.abs() <= -CURVATURE * start.slope {
            return (true, None);
        } else {
            let onwards = self.beyond.map_or(1.0, |it| it.step - before.step);
            self.beyond = if probe.slope * onwards >= 0.0 { Some(before) } else { self.beyond };
            self.best = probe;
        }
        let next = match self.beyond {
            None => Some(cubic_minimum(
                before,
                probe,
                [probe.step + 0.01 * (probe.step - before.step), 10.0 * probe.step],
            )),
            Some(beyond) => {
                let (low, high) =
                    (beyond.step.min(self.best.step), beyond.step.max(self.best.step));
                // It stays clear of the ends, so that the interval always shrinks.
                let margin = 0.1 * (high - low);
                (high - low > self.resolution)
                    .then(|| cubic_minimum(self.best, beyond, [low + margin, high - margin]))
            }
        };
        (is_better, next)
    }
}
