//! Orthonormal bases of a few long rows. The device does all that is long, and the host only works
//! on the small matrices of the rows' products with each other.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::{Device, Result, Tensor};

/// What is added to the products of rows with themselves, as a share, so that rows which are
/// almost parallel can still be told apart in f32.
const SLACK: f64 = 1e-5;
const MAX_ROUNDS: usize = 40;
const STEPS_IN_A_ROUND: usize = 8;
const MAX_SWEEPS: usize = 30;

/// The rows of a square matrix, each followed by that of the identity. What is done to the rows
/// thus leaves a matrix that does the same.
struct Augmented(Vec<Vec<f64>>);

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Augmented {
    async fn read(square: &Tensor) -> Result<Self> {
        let (values, size) = (square.to_vec::<f32>().await?, square.size(0)?);
        let row = |(at, row): (usize, &[f32])| {
            let unit = (0..size).map(|it| f64::from(it == at));
            row.iter().map(|&it| f64::from(it)).chain(unit).collect()
        };
        Ok(Self(values.chunks(size).enumerate().map(row).collect()))
    }

    fn transform(&self, device: &Device) -> Result<Tensor> {
        let size = self.0.len();
        let values = self.0.iter().flat_map(|row| &row[size..]).map(|&it| it as f32);
        Tensor::from_vec(values.collect(), [size, size], device)
    }

    /// Leaves the inverse of Cholesky's factor. A row that depends on those before becomes zero.
    fn eliminate(&mut self, slack: f64) {
        let diagonal: Vec<_> = self.0.iter().enumerate().map(|(at, row)| row[at]).collect();
        for (at, whole) in diagonal.into_iter().enumerate() {
            let (row, later) = self.0[at..].split_at_mut(1);
            let (pivot, row) = (row[0][at] + slack * whole, &mut row[0]);
            let factor = if pivot > SLACK / 10.0 * whole { pivot.sqrt().recip() } else { 0.0 };
            row.iter_mut().for_each(|it| *it *= factor);
            for other in later {
                let share = other[at] * factor;
                other.iter_mut().zip(&*row).for_each(|(it, own)| *it -= share * own);
            }
        }
    }

    /// Leaves the eigenvectors of a positive semidefinite matrix, and gives its eigenvalues, the
    /// largest first. As in Jacobi's one-sided method, pairs of rows turn until all are orthogonal.
    fn diagonalise(&mut self) -> Vec<f64> {
        let size = self.0.len();
        let square = |row: &[f64]| dot(&row[..size], row);
        for _ in 0..MAX_SWEEPS {
            let mut has_turned = false;
            for at in 1..size {
                let (earlier, rest) = self.0.split_at_mut(at);
                for a in earlier {
                    let b = &mut rest[0];
                    let (aa, bb, ab) = (square(a), square(b), dot(&a[..size], b));
                    if ab.abs() > 1e-10 * (aa * bb).sqrt() {
                        let (sin, cos) = ((2.0 * ab).atan2(aa - bb) / 2.0).sin_cos();
                        for (a, b) in a.iter_mut().zip(b) {
                            (*a, *b) = (cos * *a + sin * *b, cos * *b - sin * *a);
                        }
                        has_turned = true;
                    }
                }
            }
            if !has_turned {
                break;
            }
        }
        self.0.sort_by_cached_key(|row| crate::models::maps::descending(square(row)));
        self.0.iter().map(|row| square(row).sqrt()).collect()
    }
}

/// The matrix that makes these rows about orthonormal.
async fn separating(rows: &Tensor, slack: f64) -> Result<Tensor> {
    let mut products = Augmented::read(&rows.linear(rows, None)?).await?;
    products.eliminate(slack);
    products.transform(rows.device())
}

/// Orthonormal rows that span what these do. One that depends on those before it becomes zero.
pub(super) async fn orthonormal(mut rows: Tensor) -> Result<Tensor> {
    for slack in [SLACK, SLACK, 0.0] {
        rows = separating(&rows, slack).await?.matmul(&rows)?;
    }
    Ok(rows)
}

/// A matrix's first `count` left singular vectors, as rows, or none if they do not settle.
///
/// Some more rows than that are multiplied by `matrix * matrixᵀ` again and again. The singular
/// values of a weight lie close together, so the steps follow Chebyshev's recurrence, which damps
/// all below the rows' least eigenvalue far sooner than plain powers do.
pub(super) async fn principal(matrix: &Tensor, count: usize) -> Result<Option<Tensor>> {
    let (len, device) = (matrix.size(0)?, matrix.device());
    let (block, mut hasher) = ((2 * count + 16).min(len), DefaultHasher::new());
    // The device's generator is the user's, and must not move.
    let noise = (0..block * len).map(|at| {
        at.hash(&mut hasher);
        f32::from(hasher.finish() as i16)
    });
    let mut rows = Tensor::from_vec(noise.collect(), [block, len], device)?;
    let image = |rows: &Tensor| rows.matmul(matrix)?.linear(matrix, None);
    let mut last_error = f64::INFINITY;
    for _ in 0..MAX_ROUNDS {
        rows = orthonormal(rows).await?;
        let images = image(&rows)?;
        let products = images.linear(&rows, None)?;
        let mut small = Augmented::read(&products).await?;
        let (values, turn) = (small.diagonalise(), small.transform(device)?);
        let outside = turn.narrow(0, 0, count)?.matmul(&images.sub(products.matmul(&rows)?)?)?;
        let error = outside.square()?.sum(1, false)?.amax(0, false)?.item::<f32>().await?;
        let error = f64::from(error).sqrt();
        rows = turn.matmul(&rows)?;
        // Once it stops falling, only the rounding of f32 is left.
        if error <= 1e-5 * values[0] && error >= last_error / 2.0 {
            return rows.narrow(0, 0, count).map(Some);
        }
        last_error = error;
        let (middle, mut before) = (values[block - 1] / 2.0, rows.zeros_like());
        for _ in 0..STEPS_IN_A_ROUND {
            let next = image(&rows)?.sub(rows.mul(middle)?)?;
            let next = next.sub(before.mul(middle * middle / 4.0)?)?;
            let both = separating(&next, SLACK).await?;
            (before, rows) = (both.matmul(&rows)?, both.matmul(&next)?);
        }
    }
    Ok(None)
}
