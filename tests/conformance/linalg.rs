//! The ops of `torch.linalg`.

use coracle::{
    Tensor,
    linalg::{self, Cutoff, MatrixNorm, Triangle},
};
use coracle_tests::harness::Outcome;

use crate::arguments::Arguments;

fn cutoff(args: &Arguments<'_>) -> Outcome<Cutoff> {
    let relative = args.maybe_float("rtol")?.or(args.maybe_float("rcond")?);
    Ok(relative.into_iter().fold(Cutoff::default().atol(args.float("atol", 0.0)?), Cutoff::rtol))
}

fn norm(a: &Tensor, args: &Arguments<'_>) -> Outcome<Tensor> {
    let norm = match args.value("ord").map_or(Some("fro"), |it| it.as_str()) {
        Some(_) => {
            args.choice("ord", &[("fro", MatrixNorm::Frobenius), ("nuc", MatrixNorm::Nuclear)])?
        }
        None => MatrixNorm::Order(args.float("ord", 2.0)?),
    };
    let dims = args.ints_or("dim", &[-2, -1])?;
    let norms = linalg::matrix_norm(&a.movedim(&dims, [-2, -1])?, norm)?;
    Ok(if args.flag("keepdim", false)? {
        norms.unsqueeze(-1)?.unsqueeze(-1)?.movedim([-2, -1], dims)?
    } else {
        norms
    })
}

pub fn call(op: &str, args: &Arguments<'_>) -> Outcome<Option<Vec<Tensor>>> {
    let (a, b) = (|| args.tensor("input"), || args.tensor("other"));
    let turned_if =
        |is_turned: bool, it: &Tensor| if is_turned { it.adjoint() } else { Ok(it.clone()) };
    let is_upper = || args.flag("upper", false);
    Ok(Some(vec![match op {
        "cholesky" => turned_if(is_upper()?, &linalg::cholesky(&turned_if(is_upper()?, a()?)?)?),
        "cholesky_solve" => linalg::cholesky_solve(a()?, &turned_if(is_upper()?, b()?)?),
        "solve" => linalg::solve(a()?, b()?),
        "solve_triangular" => {
            let is_turned = !args.flag("left", true)?;
            let triangles =
                [[Triangle::Lower, Triangle::Upper], [Triangle::UnitLower, Triangle::UnitUpper]];
            let triangle = triangles[usize::from(args.flag("unitriangular", false)?)]
                [usize::from(is_upper()? != is_turned)];
            turned_if(
                is_turned,
                &linalg::solve_triangular(
                    &turned_if(is_turned, a()?)?,
                    &turned_if(is_turned, b()?)?,
                    triangle,
                )?,
            )
        }
        "inv" => linalg::inv(a()?),
        "det" => linalg::det(a()?),
        "slogdet" => return Ok(Some(<[_; 2]>::from(linalg::slogdet(a()?)?).into())),
        "svdvals" => linalg::svdvals(a()?),
        "eigvalsh" => linalg::eigvalsh(
            a()?,
            args.choice("UPLO", &[("L", Triangle::Lower), ("U", Triangle::Upper)])?,
        ),
        "pinv" => linalg::pinv(a()?, cutoff(args)?),
        "lstsq" => linalg::lstsq(a()?, b()?, cutoff(args)?),
        "matrix_norm" => Ok(norm(a()?, args)?),
        "matrix_rank" => linalg::matrix_rank(a()?, cutoff(args)?),
        "matrix_exp" => linalg::matrix_exp(a()?),
        "matrix_power" => linalg::matrix_power(a()?, args.int("n", None)?),
        "cross" => a()?.cross(b()?, args.int("dim", -1)?),
        _ => return Ok(None),
    }?]))
}
