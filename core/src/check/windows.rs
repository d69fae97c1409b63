//! Checks of convolution and pooling.

use super::case::{Case, Data, Sample};
use crate::{ConvOptions, Device, PoolOptions, Result, autograd::Backward};

const SIDE: usize = 10;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("convolution", |on| convolution(1, false, on)),
        Case::new("convolution, depthwise", |on| convolution(4, false, on)).defaults_only(),
        Case::new("convolution, backward", |on| convolution(1, true, on)).defaults_only(),
        Case::new("pooling", pooling),
    ]
}

/// Four 3 x 3 filters on four padded channels.
fn convolution(groups: usize, is_backward: bool, on: &Device) -> Result<Sample> {
    let (shape, channels) = ([1, 4, SIDE, SIDE], 4 / groups);
    let [image, grad] = [1, 2].map(|seed| Data::random(&shape, seed));
    let filters = Data::random(&[4, channels, 3, 3], 3);

    let [mut sums, mut by_image, mut by_filters] =
        [image.len(), image.len(), filters.len()].map(|len| vec![0.0; len]);
    for (at, sum) in sums.iter_mut().enumerate() {
        let (filter, y, x) = (at / SIDE / SIDE, at / SIDE % SIDE, at % SIDE);
        for tap in filter * channels * 9..(filter + 1) * channels * 9 {
            let channel = if groups == 1 { tap / 9 % channels } else { filter };
            let [y, x] = [y + tap / 3 % 3, x + tap % 3].map(|it| it.wrapping_sub(1));
            if y < SIDE && x < SIDE {
                let pixel = (channel * SIDE + y) * SIDE + x;
                *sum += filters[tap] * image[pixel];
                by_image[pixel] += filters[tap] * grad[at];
                by_filters[tap] += image[pixel] * grad[at];
            }
        }
    }

    let (image, filters) = (image.on(on)?.with_grad()?, filters.on(on)?.with_grad()?);
    let result = image.conv2d(&filters, None, &ConvOptions::default().padding(1).groups(groups))?;
    if !is_backward {
        return Sample::of(result, sums);
    }
    let grads = Backward::weighted(&[(&result, &grad.on(on)?)])?.grad(&[&image, &filters])?;
    Ok(Sample(grads, [by_image, by_filters].concat()))
}

/// The largest of each 2 x 2, and the gradient, which goes to the first of equals.
fn pooling(on: &Device) -> Result<Sample> {
    let half = SIDE / 2;
    let (image, grad) = (Data::random(&[1, SIDE, SIDE], 1), Data::random(&[1, half, half], 2));
    let (mut largest, mut by_image) = (Vec::new(), vec![0.0; image.len()]);
    for (at, &grad) in grad.iter().enumerate() {
        let corner = at / half * 2 * SIDE + at % half * 2;
        let others = [1, SIDE, SIDE + 1].map(|step| corner + step).into_iter();
        let best = others.fold(corner, |best, it| if image[it] > image[best] { it } else { best });
        largest.push(image[best]);
        by_image[best] = grad;
    }
    let image = image.on(on)?.with_grad()?;
    let result = image.max_pool2d(&PoolOptions::new(2))?;
    let mut results = Backward::weighted(&[(&result, &grad.on(on)?)])?.grad(&[&image])?;
    results.push(result);
    Ok(Sample(results, [by_image, largest].concat()))
}
