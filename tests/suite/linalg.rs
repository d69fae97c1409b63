//! Factorisations beside LAPACK's, their gradients, and what they refuse.

use coracle::{
    ByteSize, DType, Device, DeviceChoice, ErrorKind, Result, Tensor,
    autograd::{GradcheckOptions, gradcheck, hessian, jacobian},
    linalg::{self, Cutoff, MatrixNorm, QrMode, Triangle},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_mentions, assert_refused},
    science::records,
};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    for record in records("matrix") {
        let [rows, columns]: [usize; 2] = serde_json::from_value(record["shape"].clone()).unwrap();
        let kind = record["matrix"].as_str().unwrap();
        for &setup in Setup::BOTH {
            let is_slow =
                rows > 200 || (setup.needs() == [Need::Gpu] && rows > 64 && kind != "deficient");
            let needs = [setup.needs(), if is_slow { &[Need::Full] } else { &[] }].concat();
            let name = format!("linalg::beside_lapack::{kind}_{rows}x{columns}::{}", setup.name());
            let record = record.clone();
            suite.add_named(name, &needs, move || {
                beside_lapack(&record, [rows, columns], &setup.shared())
            });
        }
    }
    suite.add_on(Setup::BOTH, gradients);
    suite.add_on(Setup::BOTH, whole_bases_and_batches);
    suite.add_on(Setup::BOTH, any_scale);
    suite.add_on(Setup::BOTH, determinants_of_singular_matrices);
    suite.add(&[], a_tall_matrix_keeps_its_small_columns);
    suite.add_on(Setup::BOTH, bad_matrices_are_named);
    suite.add_on(Setup::BOTH, complex_systems);
    suite.add_on_both(large_systems_page);
}

fn noise(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Array::named("a", shape).tensor(dtype, device)
}

/// A quarter of the eigenvalues are distinct. The others are 0, or 1 if they are to be "repeated".
fn matrix(kind: &str, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let factor = |rows, columns| noise(&[rows, columns], DType::F64, &Device::cpu());
    if kind == "full" {
        return factor(rows, columns);
    }
    let rank = rows.min(columns) / 4;
    let product = factor(rows, rank)?.matmul(&factor(columns, rank)?.t()?)?;
    product.add(product.full_like(kind == "repeated")?.tril(0)?.triu(0)?)
}

fn exactly(tensor: &Tensor) -> Result<Tensor> {
    tensor.to(&Device::cpu())?.to_dtype(DType::F64)
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f64> {
    exactly(a)?.sub(exactly(b)?)?.norm()?.item().wait()
}

fn from_orthogonal(columns: &Tensor) -> Result<f64> {
    let columns = exactly(columns)?;
    let products = columns.adjoint()?.matmul(&columns)?;
    distance(&products, &Tensor::eye(columns.size(-1)?, DType::F64, columns.device())?)
}

fn is_sorted(values: &Tensor) -> Result<bool> {
    Ok(values.to_vec::<f64>().wait()?.is_sorted())
}

/// How far the product of the factors is from the matrix, and they from being orthogonal.
fn residuals(op: &str, a: &Tensor) -> Result<[f64; 2]> {
    Ok(match op {
        "lu" => {
            let (p, l, u) = linalg::lu(a)?;
            let (p, l, u) = (exactly(&p)?, exactly(&l)?, exactly(&u)?);
            assert!(l.abs()?.max()?.item::<f64>().wait()? <= 1.0, "it must pivot");
            [distance(&p.matmul(&l.tril(0)?)?.matmul(&u.triu(0)?)?, a)?, from_orthogonal(&p)?]
        }
        "qr" => {
            let (q, r) = linalg::qr(a, QrMode::Reduced)?;
            [distance(&exactly(&q)?.matmul(&exactly(&r)?.triu(0)?)?, a)?, from_orthogonal(&q)?]
        }
        "svd" => {
            let (u, s, vh) = linalg::svd(a, false)?;
            assert!(is_sorted(&s.neg()?)?);
            let product = exactly(&u)?.mul(exactly(&s)?)?.matmul(&exactly(&vh)?)?;
            [distance(&product, a)?, from_orthogonal(&u)? + from_orthogonal(&vh.t()?)?]
        }
        _ => {
            let (values, vectors) = linalg::eigh(a, Triangle::Lower)?;
            assert!(is_sorted(&values)?);
            let (a, vectors) = (exactly(a)?, exactly(&vectors)?);
            let product = vectors.mul(exactly(&values)?)?.matmul(&vectors.t()?)?;
            [distance(&product, &a.tril(0)?.add(a.tril(-1)?.t()?)?)?, from_orthogonal(&vectors)?]
        }
    })
}

fn beside_lapack(record: &Value, shape: [usize; 2], device: &Device) -> Outcome {
    let (a, mut failures) = (matrix(record["matrix"].as_str().unwrap(), shape)?, Vec::new());
    for (op, theirs) in record["residuals"].as_object().unwrap() {
        let theirs: [[f64; 2]; 2] = serde_json::from_value(theirs.clone())?;
        for (dtype, theirs) in [DType::F32, DType::F64].into_iter().zip(theirs) {
            let ours = residuals(op, &a.to_dtype(dtype)?.to(device)?)?;
            println!(
                "{op} of {dtype}: {:?} times LAPACK's",
                [0, 1].map(|at| ours[at] / theirs[at])
            );
            if !(0..2).all(|at| ours[at] <= 10.0 * theirs[at]) {
                failures.push(format!("{op} of {dtype}: {ours:?}, and LAPACK has {theirs:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn gradients(device: &Device) -> Outcome {
    type Function = fn(&Tensor) -> Result<Tensor>;
    fn joined(parts: &[Tensor]) -> Result<Tensor> {
        Tensor::cat(&parts.iter().map(|it| it.flatten(0, -1)).collect::<Result<Vec<_>>>()?, 0)
    }
    // The squares of vectors do not depend on their signs.
    let of_any: [(&str, Function); 5] = [
        ("lu", |a| linalg::lu(a).and_then(|(_, l, u)| joined(&[l, u]))),
        ("qr", |a| linalg::qr(a, QrMode::Reduced).and_then(|(q, r)| joined(&[q, r]))),
        ("svd", |a| {
            linalg::svd(a, false).and_then(|(u, s, vh)| joined(&[u.square()?, s, vh.square()?]))
        }),
        ("pinv", |a| linalg::pinv(a, Cutoff::default())),
        ("nuclear norm", |a| linalg::matrix_norm(a, MatrixNorm::Nuclear)),
    ];
    let of_squares: [(&str, Function); 4] = [
        ("eigh", |a| {
            linalg::eigh(&a.add(a.t()?)?, Triangle::Upper)
                .and_then(|(w, v)| joined(&[w, v.square()?]))
        }),
        ("cholesky", |a| linalg::cholesky(&a.matmul(&a.t()?)?)),
        ("second derivatives of det", |a| jacobian(linalg::det, a)),
        ("second derivatives of solve", |a| jacobian(|a| linalg::solve(a, &a.exp()?), a)),
    ];
    let shapes = [[3, 3], [4, 2], [2, 4]];
    let cases = of_any.iter().flat_map(|it| shapes.map(|shape| (it, shape)));
    for ((name, function), shape) in cases.chain(of_squares.iter().map(|it| (it, shapes[0]))) {
        let a = noise(&shape, DType::F64, device)?;
        let outcome = gradcheck(|it| function(&it[0]), &[&a], GradcheckOptions::default()).wait();
        outcome.map_err(|it| format!("{name} of {shape:?}: {it}"))?;
    }
    Ok(())
}

fn whole_bases_and_batches(device: &Device) -> Outcome {
    for shape in [[2, 3, 9, 4], [1, 2, 3, 5], [1, 2, 70, 3], [0, 2, 3, 3]] {
        let (a, rank) = (noise(&shape, DType::F32, device)?, shape[2].min(shape[3]));
        let ((q, r), (u, s, vh)) = (linalg::qr(&a, QrMode::Complete)?, linalg::svd(&a, true)?);
        assert_eq!([q.size(-1)?, u.size(-1)?, vh.size(-2)?], [shape[2], shape[2], shape[3]]);
        let product =
            u.narrow(-1, 0, rank)?.mul(s.unsqueeze(-2)?)?.matmul(&vh.narrow(-2, 0, rank)?)?;
        for error in [
            distance(&q.matmul(&r)?, &a),
            distance(&product, &a),
            from_orthogonal(&q),
            from_orthogonal(&u),
            from_orthogonal(&vh),
        ] {
            assert!(*error.as_ref().unwrap() < 2e-5, "{shape:?}: {error:?}");
        }
    }
    Ok(())
}

/// The squares of such elements are past the range of f32.
fn any_scale(device: &Device) -> Outcome {
    let a = noise(&[6, 6], DType::F32, device)?;
    for scale in [2f64.powi(-80), 2f64.powi(80), 0.0] {
        for op in ["lu", "qr", "svd", "eigh"] {
            let [product, orthogonal] = residuals(op, &a.mul(scale)?)?;
            assert!(
                product <= 1e-5 * scale && orthogonal < 1e-5,
                "{op} at {scale}: {product}, {orthogonal}"
            );
        }
    }
    // Rows of very different sizes make no matrix singular.
    let sizes = Tensor::linspace(-20.0, 20.0, 6, device)?.exp()?.unsqueeze(1)?;
    let scaled = linalg::solve(&a.mul(&sizes)?, &sizes)?;
    Array::read(&linalg::solve(&a, &sizes.ones_like())?)?.assert_is(&scaled, 1e-3, "scaled rows");
    Ok(())
}

fn a_tall_matrix_keeps_its_small_columns() -> Outcome {
    let x = Tensor::linspace(10.0, 10.1, 20_000, &Device::cpu())?;
    let a = Tensor::stack(&[x.ones_like(), x], 1)?;
    assert!(residuals("qr", &a)?[0] < 1e-5 * a.norm()?.item::<f64>().wait()?);
    let want = Array::read(&linalg::svdvals(&exactly(&a)?)?)?;
    want.assert_is(&linalg::svdvals(&a)?, 1e-3, "singular values");
    // A line is fitted, although the columns are nearly parallel.
    let line = Tensor::from_slice(&[2f32, -3.0], 2, a.device())?;
    Array::read(&line)?.assert_is(
        &linalg::lstsq(&a, &a.mv(&line)?, Cutoff::default().rtol(1e-6))?,
        1e-2,
        "lstsq",
    );
    Ok(())
}

fn bad_matrices_are_named(device: &Device) -> Outcome {
    for size in [3, 100] {
        let good = Tensor::eye(size, DType::F32, device)?;
        let batch = Tensor::stack(&[&good, &good, &good.ones_like(), &good], 0)?;
        for (result, problem) in [
            (linalg::solve(&batch, &good), "singular"),
            (linalg::inv(&batch), "singular"),
            (linalg::matrix_power(&batch, -2), "singular"),
            (linalg::cholesky(&batch), "not positive definite"),
        ] {
            let error = result?.to_vec::<f32>().wait().unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Matrix { matrix: Some(2), .. }), "{error}");
            assert_mentions(&error.to_string(), &[problem, "linalg.rs"]);
        }
        assert_eq!(linalg::det(&batch)?.to_vec::<f32>().wait()?, [1.0, 1.0, 0.0, 1.0]);
    }
    let rounded = Tensor::arange(9, device)?.add(1)?.mul(0.1)?.reshape([3, 3])?;
    assert_refused(linalg::inv(&rounded)?.to_vec::<f32>().wait(), &["singular"]);
    let wide = noise(&[2, 3], DType::F32, device)?;
    assert_refused(linalg::inv(&wide), &["inv", "square"]);
    assert_refused(linalg::solve(&rounded, &wide), &["solve", "[2, 3]"]);
    assert_refused(linalg::svdvals(&wide.select(0, 0)?), &["svdvals", "[3]"]);
    for size in [3, 70] {
        let unknown = Tensor::full([size, size], f64::NAN, DType::F32, device)?;
        for values in [linalg::svdvals(&unknown)?, linalg::eigvalsh(&unknown, Triangle::Lower)?] {
            assert_refused(values.to_vec::<f32>().wait(), &["NaN"]);
        }
    }
    Ok(())
}

fn determinants_of_singular_matrices(device: &Device) -> Outcome {
    let counting = Array::from_fn(&[3, 3], |at| (3 * at[0] + at[1] + 1) as f64);
    // By two elements in different rows and columns, it is the element in the third of each, with a sign.
    let sign = |a: usize, b: usize| [0.0, 1.0, -1.0][(b + 3 - a) % 3];
    for a in [counting.map(|it| it * 0.1), counting.map(|it| (it > 8.0).into()), counting] {
        let third = |a: usize, b: usize| (6 - a - b) % 3;
        let want = Array::from_fn(&[3; 4], |at| {
            sign(at[0], at[2])
                * sign(at[1], at[3])
                * a.at(&[third(at[0], at[2]), third(at[1], at[3])])
        });
        want.assert_is(&hessian(linalg::det, &a.on(device)?)?, 1e-5, "hessian");
    }
    let lopsided = Tensor::from_slice(&[1e4f32, 1e-4, 0.0], 3, device)?.diag(0)?;
    Array::from_fn(&[3, 3], |at| (at == [2, 2]).into()).assert_is(
        &jacobian(linalg::det, &lopsided)?,
        1e-6,
        "cofactors",
    );
    let unknown = Tensor::from_slice(&[0f32, 1.0, f32::NAN, 1.0], [2, 2], device)?;
    for number in [linalg::det(&unknown)?, linalg::slogdet(&unknown)?.1] {
        assert!(number.item::<f32>().wait()?.is_nan());
    }
    Ok(())
}

fn complex_systems(device: &Device) -> Outcome {
    let a = noise(&[2, 4, 4, 2], DType::F32, device)?.view_as_complex()?;
    let b = noise(&[4, 3, 2], DType::F32, device)?.view_as_complex()?;
    Array::read(&b.expand([2, 4, 3])?)?.assert_is(
        &a.matmul(&linalg::solve(&a, &b)?)?,
        1e-4,
        "solve",
    );
    let square = a.matmul(&a.adjoint()?)?;
    let lower = linalg::cholesky(&square)?;
    Array::read(&square)?.assert_is(&lower.matmul(&lower.adjoint()?)?, 1e-5, "cholesky");
    let ignored = Tensor::complex(
        &Tensor::zeros((), DType::F32, device)?,
        &Tensor::eye(4, DType::F32, device)?,
    )?;
    let spoiled = square.add(ignored)?;
    Array::read(&lower)?.assert_is(&linalg::cholesky(&spoiled)?, 1e-5, "the diagonal");
    let values = |it| linalg::eigvalsh(it, Triangle::Lower);
    Array::read(&values(&square)?)?.assert_is(&values(&spoiled)?, 1e-5, "the diagonal");
    assert_refused(linalg::svd(&a, false), &["svd", "c64"]);
    let nuclear = |x: &Tensor| linalg::matrix_norm(&b.mul(x)?, MatrixNorm::Nuclear);
    assert_refused(hessian(nuclear, &b.real()?), &["no second derivative"]);
    Ok(())
}

fn large_systems_page(choice: DeviceChoice) -> Outcome {
    const SIZE: usize = 900;
    let budget = ByteSize::mib(3);
    let (device, host) = (open(budgeted(choice, budget)), Device::cpu());
    let (a, x) = (noise(&[SIZE, SIZE], DType::F32, &host)?, noise(&[SIZE, 2], DType::F32, &host)?);
    let definite = a.matmul(&a.t()?)?.add(Tensor::eye(SIZE, DType::F32, &host)?.mul(50)?)?;
    // Its rows must be swapped back.
    let a = definite.roll(333, 0)?;
    let solved = linalg::solve(&a.to(&device)?, &a.matmul(&x)?.to(&device)?)?;
    Array::read(&x)?.assert_is(&solved, 1e-4, "solve");
    let lower = linalg::cholesky(&definite.to(&device)?)?;
    Array::read(&x)?.assert_is(
        &linalg::cholesky_solve(&definite.matmul(&x)?.to(&device)?, &lower)?,
        1e-4,
        "cholesky",
    );
    Array::read(&linalg::svdvals(&a)?)?.assert_is(
        &linalg::svdvals(&a.to(&device)?)?,
        1e-5,
        "svdvals",
    );
    assert!(device.stats().peak <= budget.0);
    Ok(())
}
