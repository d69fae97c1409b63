//! Fourier transforms against their definition.

use std::f64::consts::TAU;

use coracle::{
    ByteSize, DType, Device, DeviceChoice, Tensor,
    autograd::{GradcheckOptions, gradcheck, jacobian},
    fft::{self, Norm, StftOptions},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, any_length);
    suite.add_on(Setup::BOTH, round_trips);
    suite.add_on(Setup::BOTH, second_derivatives);
    suite.add_on_both(a_signal_longer_than_the_budget);
    suite.add(&[], bad_arguments);
}

/// Checks up to 40 bins of the last row of a transform with the norm "ortho".
fn assert_transform(signal: &Array, spectrum: &Tensor) -> Outcome {
    let (spectrum, [rows, len, parts]) = (Array::read(spectrum)?, signal.shape[..].try_into()?);
    let bins = spectrum.shape[1];
    for bin in (0..bins).rev().step_by(bins.div_ceil(40)) {
        let mut sum = [0.0; 2];
        for at in 0..len {
            let (sin, cos) = (-TAU * (at * bin % len) as f64 / len as f64).sin_cos();
            let [real, imag] =
                [0, 1].map(|it| if it < parts { signal.at(&[rows - 1, at, it]) } else { 0.0 });
            sum = [sum[0] + real * cos - imag * sin, sum[1] + real * sin + imag * cos];
        }
        for (part, sum) in sum.into_iter().enumerate() {
            let (got, want) = (spectrum.at(&[rows - 1, bin, part]), sum / (len as f64).sqrt());
            assert!((got - want).abs() < 3e-6, "bin {bin} of {len}: {got}, not {want}");
        }
    }
    Ok(())
}

fn any_length(device: &Device) -> Outcome {
    for len in [1, 2, 3, 8, 15, 97, 400, 1024, 1031, 4096, 6000, 10007] {
        let (complex, real) = (Array::random(&[2, len, 2], 1), Array::random(&[2, len, 1], 2));
        assert_transform(
            &complex,
            &fft::fft(&complex.on(device)?.view_as_complex()?, None, -1, Norm::Ortho)?,
        )?;
        let signal = real.on(device)?.squeeze(2)?;
        let spectrum = fft::rfft(&signal, None, -1, Norm::Ortho)?;
        assert_eq!(spectrum.shape(), [2, len / 2 + 1]);
        assert_transform(&real, &spectrum)?;
        Array::read(&signal)?.assert_is(
            &fft::irfft(&spectrum, Some(len), -1, Norm::Ortho)?,
            3e-6,
            len,
        );
    }
    Ok(())
}

fn round_trips(device: &Device) -> Outcome {
    let volume = Array::random(&[3, 5, 6], 3);
    let spectrum = fft::rfftn(&volume.on(device)?, (), (), Norm::Forward)?;
    assert_eq!(spectrum.shape(), [3, 5, 4]);
    volume.assert_is(&fft::irfftn(&spectrum, (), (), Norm::Forward)?, 2e-6, "irfftn");
    let whole = fft::fftn(&volume.on(device)?, (), (), Norm::Forward)?;
    Array::read(&spectrum)?.assert_is(&whole.narrow(2, 0, 4)?, 1e-6, "fftn");
    volume.assert_is(&fft::ifftn(&whole, (), (), Norm::Forward)?.real()?, 2e-6, "ifftn");

    let sound = Array::random(&[2, 3000], 4);
    let options =
        StftOptions::new(400).hop_length(160).window(&fft::hann_window(400, true, device)?);
    let spectra = fft::stft(&sound.on(device)?, &options)?;
    assert_eq!(spectra.shape(), [2, 201, 19]);
    sound.assert_is(&fft::istft(&spectra, &options, Some(3000))?, 1e-5, "istft");
    assert_eq!(
        fft::fftshift(&fft::fftfreq(4, 0.5, device)?, ())?.to_vec::<f32>().wait()?,
        [-1.0, -0.5, 0.0, 0.5]
    );
    Ok(())
}

fn second_derivatives(device: &Device) -> Outcome {
    let filtered = |x: &Tensor| {
        fft::irfft(&fft::rfft(x, None, 0, Norm::Ortho)?.square()?, Some(5), 0, Norm::Ortho)
    };
    let x = Array::random(&[5], 5).on(device)?;
    Ok(gradcheck(|it| jacobian(filtered, &it[0]), &[&x], GradcheckOptions::default()).wait()?)
}

fn a_signal_longer_than_the_budget(choice: DeviceChoice) -> Outcome {
    let budget = ByteSize::mib(3);
    let device = open(budgeted(choice, budget));
    for len in [1 << 19, 200_003] {
        let signal = Array::random(&[1, len, 2], 6);
        assert_transform(
            &signal,
            &fft::fft(&signal.on(&device)?.view_as_complex()?, None, -1, Norm::Ortho)?,
        )?;
    }
    assert!(device.stats().peak <= budget.0);
    Ok(())
}

fn bad_arguments() -> Outcome {
    let x = Tensor::ones(8, DType::F32, &Device::cpu())?;
    assert_refused(fft::fft(&x, Some(0), 0, Norm::Ortho), &["fft"]);
    assert_refused(fft::fft(&x, None, 1, Norm::Ortho), &["fft", "1"]);
    assert_refused(fft::fft(&x.to_dtype(DType::F64)?, None, 0, Norm::Ortho), &["fft", "f64"]);
    assert_refused(fft::rfft(&x.to_dtype(DType::C64)?, None, 0, Norm::Ortho), &["rfft", "c64"]);
    assert_refused(fft::stft(&x, &StftOptions::new(16).center(false)), &["stft"]);
    Ok(())
}
