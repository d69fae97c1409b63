// What the bodies in `science_table.rs` call. The bindings of JS and of Python both include it.

fn cutoff(atol: f64, rtol: Option<f64>) -> Cutoff {
    rtol.into_iter().fold(Cutoff::default().atol(atol), Cutoff::rtol)
}

fn short_time(
    n_fft: usize,
    hop_length: Option<usize>,
    window: Option<&Tensor>,
    onesided: Option<bool>,
) -> StftOptions {
    let options = hop_length.into_iter().fold(StftOptions::new(n_fft), StftOptions::hop_length);
    onesided
        .into_iter()
        .fold(window.into_iter().fold(options, StftOptions::window), StftOptions::onesided)
}
