//! Tests of the libraries, through their public API.

mod attention;
mod browser;
mod elementwise;
mod matmul;
mod models;
mod movement;
mod paging;
mod real_models;
mod rows;
mod runtime;
mod safetensors;
mod text;

use coracle_tests::harness::Suite;

fn main() -> std::process::ExitCode {
    browser::record_shaders();
    let mut suite = Suite::default();
    for register in [
        elementwise::register,
        movement::register,
        rows::register,
        matmul::register,
        attention::register,
        runtime::register,
        safetensors::register,
        text::register,
        models::register,
        paging::register,
        real_models::register,
    ] {
        register(&mut suite);
    }
    let outcome = suite.run();

    // These go over the shaders that the tests above made, so they wait for all of them.
    let mut afterwards = Suite::default();
    browser::register(&mut afterwards);
    let later = afterwards.run();
    if outcome == std::process::ExitCode::SUCCESS { later } else { outcome }
}
