//! Matrix products against plain loops.

use coracle::{DType, Device, Result, Tensor};
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Outcome, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, sizes_around_tile_edges);
    suite.add_on(Setup::FUSED, every_layout_and_weight_dtype);
    suite.add_on(Setup::FUSED, large_tiles);
    suite.add_on(Setup::FUSED, a_depth_past_any_loop_cap);
    suite.add_on(Setup::FUSED, a_skinny_product_is_split_along_its_depth);
    suite.add_on(Setup::ALL, batches_and_vectors);
    suite.add_on(Setup::ALL, a_gated_epilogue);
}

/// `a` is [.., m, k] and `b` is [k, n].
pub fn product(a: &Array, b: &Array) -> Array {
    let (depth, columns) = (b.shape[0], b.shape[1]);
    let mut values = vec![0.0; a.values.len() / depth * columns];
    for (row, out) in a.values.chunks(depth).zip(values.chunks_mut(columns)) {
        for (left, right) in row.iter().zip(b.values.chunks(columns)) {
            out.iter_mut().zip(right).for_each(|(out, right)| *out += left * right);
        }
    }
    Array { shape: [&a.shape[..a.shape.len() - 1], &[columns]].concat(), values }
}

#[derive(Clone, Copy, Debug)]
pub enum Stored {
    Rows,
    Columns,
    /// Inside a wider matrix, and backwards.
    Scattered,
}

/// A view that shows `matrix`.
pub fn stored(matrix: &Array, how: Stored, dtype: DType, device: &Device) -> Result<Tensor> {
    let (rows, columns) = (matrix.shape[0], matrix.shape[1]);
    match how {
        Stored::Rows => matrix.tensor(dtype, device),
        Stored::Columns => Array::from_fn(&[columns, rows], |at| matrix.at(&[at[1], at[0]]))
            .tensor(dtype, device)?
            .transpose(0, 1),
        Stored::Scattered => Array::from_fn(&[rows, columns, 2], |at| match at[2] {
            0 => f64::NAN,
            _ => matrix.at(&[rows - 1 - at[0], at[1]]),
        })
        .tensor(dtype, device)?
        .select(2, 1)?
        .flip(0),
    }
}

fn check([m, k, n]: [usize; 3], ways: [Stored; 2], dtype: DType, device: &Device) -> Outcome {
    let (a, b) = (Array::random(&[m, k], 1), Array::random(&[k, n], 2));
    let got =
        stored(&a, ways[0], DType::F32, device)?.matmul(&stored(&b, ways[1], dtype, device)?)?;
    product(&a, &b).assert_is(&got, 1e-5, ([m, k, n], ways, dtype));
    Ok(())
}

fn sizes_around_tile_edges(device: &Device) -> Outcome {
    for m in [1, 2, 3, 4, 5, 17, 64, 65] {
        for (k, n) in [(1, 1), (3, 5), (4, 4), (8, 7), (33, 63), (64, 64), (260, 132), (1032, 9)] {
            check([m, k, n], [Stored::Rows, Stored::Columns], DType::F32, device)?;
            check([m, k, n], [Stored::Rows, Stored::Rows], DType::F32, device)?;
        }
    }
    Ok(())
}

fn every_layout_and_weight_dtype(device: &Device) -> Outcome {
    for rows in [1, 2, 36] {
        for way in [Stored::Rows, Stored::Columns, Stored::Scattered] {
            for dtype in [DType::F32, DType::F16, DType::BF16] {
                check([rows, 72, 68], [Stored::Rows, way], dtype, device)?;
            }
            check([rows, 76, 68], [way, Stored::Columns], DType::BF16, device)?;
        }
    }
    Ok(())
}

fn large_tiles(device: &Device) -> Outcome {
    check([1796, 36, 1924], [Stored::Rows, Stored::Rows], DType::F32, device)?;
    check([1921, 35, 1795], [Stored::Columns, Stored::Columns], DType::F32, device)?;
    check([900, 72, 962], [Stored::Rows, Stored::Columns], DType::BF16, device)?;
    check([250, 136, 260], [Stored::Rows, Stored::Columns], DType::F16, device)
}

fn a_depth_past_any_loop_cap(device: &Device) -> Outcome {
    let ones = |shape: [usize; 2]| Array::from_fn(&shape, |_| 1.0).on(device);
    for rows in [1, 5] {
        let got = ones([rows, 300_000])?.matmul(&ones([300_000, 3])?)?;
        Array::from_fn(&[rows, 3], |_| 300_000.0).assert_is(&got, 0.0, rows);
    }
    Ok(())
}

fn a_skinny_product_is_split_along_its_depth(device: &Device) -> Outcome {
    check([9, 4096, 12], [Stored::Rows, Stored::Columns], DType::BF16, device)?;
    check([2, 96, 2052], [Stored::Rows, Stored::Rows], DType::F32, device)?;
    check([1, 3003, 5], [Stored::Scattered, Stored::Rows], DType::F32, device)
}

fn batches_and_vectors(device: &Device) -> Outcome {
    for rows in [2, 9] {
        let (a, b) = (Array::random(&[2, 1, rows, 8], 1), Array::random(&[3, 8, 4], 2));
        let want = Array::from_fn(&[2, 3, rows, 4], |at| {
            (0..8).map(|k| a.at(&[at[0], 0, at[2], k]) * b.at(&[at[1], k, at[3]])).sum()
        });
        want.assert_is(&a.on(device)?.matmul(&b.on(device)?)?, 1e-5, rows);
    }
    let vector = Tensor::from_slice(&[1f32, 2., 3.], 3, device)?;
    Array::from_fn(&[], |_| 14.0).assert_is(&vector.matmul(&vector)?, 0.0, "dot");
    let empty = Tensor::zeros([2, 0], DType::F32, device)?;
    Array::from_fn(&[2, 2], |_| 0.0).assert_is(
        &empty.matmul(&empty.transpose(0, 1)?)?,
        0.0,
        "empty",
    );
    Ok(())
}

fn a_gated_epilogue(device: &Device) -> Outcome {
    for rows in [1, 10] {
        let x = Array::random(&[rows, 24], 1);
        let [gate, up] = [2, 3].map(|seed| Array::random(&[24, 20], seed));
        let (gated, raised) = (product(&x, &gate), product(&x, &up));
        let want = Array::from_fn(&[rows, 20], |at| {
            gated.at(at) / (1.0 + (-gated.at(at)).exp()) * raised.at(at) + 1.0
        });
        let project =
            |weight| x.on(device)?.matmul(&stored(weight, Stored::Columns, DType::BF16, device)?);
        want.assert_is(&(project(&gate)?.silu()? * project(&up)? + 1), 1e-5, rows);
    }
    Ok(())
}
