//! The ops of `torch.fft`, and the short-time transforms.

use coracle::{
    DType, PadMode, Tensor,
    fft::{self, Norm, StftOptions},
};
use coracle_tests::harness::Outcome;

use crate::arguments::Arguments;

fn short_time(args: &Arguments<'_>) -> Outcome<StftOptions> {
    let n_fft = args.int("n_fft", None)?;
    let ones = Tensor::ones(args.int("win_length", n_fft)?, DType::F32, args.device)?;
    let modes = [
        ("reflect", PadMode::Reflect),
        ("constant", PadMode::Constant(0.0)),
        ("replicate", PadMode::Replicate),
    ];
    let options = StftOptions::new(n_fft)
        .hop_length(args.int("hop_length", n_fft / 4)?)
        .window(args.optional("window")?.unwrap_or(&ones))
        .center(args.flag("center", true)?)
        .pad_mode(args.choice("pad_mode", &modes)?)
        .normalized(args.flag("normalized", false)?);
    Ok(if args.value("onesided").is_some() {
        options.onesided(args.flag("onesided", true)?)
    } else {
        options
    })
}

pub fn call(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let norm = || {
        args.choice(
            "norm",
            &[("backward", Norm::Backward), ("forward", Norm::Forward), ("ortho", Norm::Ortho)],
        )
    };
    macro_rules! by_name {
        ($size:expr, $dim:expr => $($name:ident)*) => {
            match op {
                $(stringify!($name) => return Ok(Some(fft::$name(x, $size, $dim, norm()?)?)),)*
                _ => {}
            }
        };
    }
    by_name!(args.maybe_int("n")?, args.int("dim", -1)? => fft ifft rfft irfft);
    by_name!(args.ints("s")?, args.ints("dim")? => fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn);
    Ok(Some(match op {
        "fftshift" => fft::fftshift(x, args.ints("dim")?),
        "ifftshift" => fft::ifftshift(x, args.ints("dim")?),
        "stft" if args.flag("return_complex", true)? => fft::stft(x, &short_time(args)?),
        "istft" => fft::istft(x, &short_time(args)?, args.maybe_int("length")?),
        _ => return Ok(None),
    }?))
}
