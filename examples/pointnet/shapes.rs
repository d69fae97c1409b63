//! Makes up point clouds: noisy surfaces, stretched and turned at random.

use std::f32::consts::TAU;

use coracle::{Device, Result, Tensor};
use coracle_native::Wait;

pub const NAMES: [&str; 5] = ["sphere", "cube", "cylinder", "cone", "torus"];
pub const POINTS: usize = 256;

/// A place on a shape, from three uniform numbers.
fn surface(shape: usize, [a, b, c]: [f32; 3]) -> [f32; 3] {
    let around =
        |radius: f32, height: f32| [radius * (TAU * a).cos(), height, radius * (TAU * a).sin()];
    let level = 2.0 * b - 1.0;
    match NAMES[shape] {
        "sphere" => around((1.0 - level * level).sqrt(), level),
        "cube" => {
            let mut point =
                [2.0 * a - 1.0, level, if c < 0.5 { -1.0 } else { 1.0 }].map(|it| 0.7 * it);
            point.rotate_left((6.0 * c) as usize % 3);
            point
        }
        "cylinder" if c < 0.25 => around(0.6 * level.abs().sqrt(), 0.9 * level.signum()),
        "cylinder" => around(0.6, 0.9 * level),
        "cone" => around(0.9 * b.sqrt(), if c < 0.3 { -0.6 } else { 1.1 - 1.7 * b.sqrt() }),
        _ => around(0.75 + 0.28 * (TAU * b).cos(), 0.28 * (TAU * b).sin()),
    }
}

/// Points [count * POINTS, 3] and labels, from the generator of the CPU device `source`.
pub fn batch(count: usize, source: &Device, device: &Device) -> Result<[Tensor; 2]> {
    let draws = Tensor::rand([count, 7 + 6 * POINTS], source)?.to_vec::<f32>().wait()?;
    let (mut points, mut labels) = (Vec::new(), Vec::new());
    for draws in draws.chunks(7 + 6 * POINTS) {
        let (shape, angles, scales) =
            ((draws[0] * NAMES.len() as f32) as usize, &draws[1..4], &draws[4..7]);
        for it in draws[7..].chunks(6) {
            let place = surface(shape, [it[0], it[1], it[2]]);
            let mut point = [0, 1, 2]
                .map(|axis| place[axis] * (0.9 + 0.2 * scales[axis]) + 0.04 * (it[3 + axis] - 0.5));
            for angle in angles {
                let (sin, cos) = (TAU * angle).sin_cos();
                point =
                    [point[2], cos * point[0] - sin * point[1], sin * point[0] + cos * point[1]];
            }
            points.extend(point);
        }
        labels.push(shape as i32);
    }
    Ok([
        Tensor::from_vec(points, [count * POINTS, 3], device)?,
        Tensor::from_vec(labels, count, device)?,
    ])
}
