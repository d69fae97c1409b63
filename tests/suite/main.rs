//! Tests of the libraries, through their public API.

mod allocator;
mod anomalies;
mod app;
mod architectures;
mod arrays;
mod attention;
mod attention_extras;
mod autograd;
mod batches;
mod browser;
mod candidates;
mod collating;
mod compiling;
mod complex;
mod control_flow;
mod custom_ops;
mod doubles;
mod elementwise;
mod embedded;
mod embeddings;
mod encoders;
mod experts;
mod families;
mod family_models;
mod faults;
mod finetuning;
mod fourier;
mod gguf;
mod gradients;
mod hostile_files;
mod integers;
mod interop;
mod large_ops;
mod layers;
mod leaks;
mod lean;
mod linalg;
mod loader;
mod manual;
mod matmul;
mod matrix_units;
mod memory;
mod messages;
mod model_files;
mod models;
mod modules;
mod movement;
mod networks;
mod onnx;
mod onnx_cases;
mod pacing;
mod pages;
mod paging;
mod pending;
mod placement;
mod points;
mod precision;
mod printing;
mod properties;
mod quantised;
mod random;
mod real_models;
mod resnet;
mod rows;
mod running_ahead;
mod runtime;
mod safetensors;
mod scalars;
mod self_test;
mod shaders;
mod sorts;
mod speculation;
mod splitting;
mod sums;
mod templates;
mod text;
mod threads;
mod training;
mod training_costs;
mod transfers;
mod transforms;
mod translation;
mod tuning;

use coracle_tests::harness::Suite;

fn main() -> std::process::ExitCode {
    shaders::record();
    let mut suite = Suite::default();
    for register in [
        elementwise::register,
        movement::register,
        rows::register,
        matmul::register,
        matrix_units::register,
        attention::register,
        attention_extras::register,
        pages::register,
        batches::register,
        experts::register,
        families::register,
        family_models::register,
        encoders::register,
        sorts::register,
        speculation::register,
        transfers::register,
        training_costs::register,
        candidates::register,
        quantised::register,
        precision::register,
        tuning::register,
        large_ops::register,
        random::register,
        properties::register,
        gradients::register,
        autograd::register,
        modules::register,
        training::register,
        loader::register,
        arrays::register,
        interop::register,
        runtime::register,
        safetensors::register,
        text::register,
        models::register,
        architectures::register,
        gguf::register,
        embeddings::register,
        paging::register,
        splitting::register,
        memory::register,
        faults::register,
        custom_ops::register,
        points::register,
        messages::register,
        collating::register,
        control_flow::register,
        compiling::register,
        scalars::register,
        running_ahead::register,
        onnx::register,
        onnx_cases::register,
        resnet::register,
        manual::register,
        embedded::register,
        pacing::register,
        pending::register,
        placement::register,
        self_test::register,
        finetuning::register,
        real_models::register,
        lean::register,
        complex::register,
        doubles::register,
        fourier::register,
        layers::register,
        linalg::register,
        printing::register,
        transforms::register,
        anomalies::register,
        integers::register,
        sums::register,
        threads::register,
        templates::register,
        model_files::register,
    ] {
        register(&mut suite);
    }
    let outcome = suite.run();

    // These count all of the process's memory, or go over the shaders that the others made.
    let mut afterwards = Suite::default();
    leaks::register(&mut afterwards);
    hostile_files::register(&mut afterwards);
    browser::register(&mut afterwards);
    translation::register(&mut afterwards);
    let later = afterwards.run_one_by_one();
    if outcome == std::process::ExitCode::SUCCESS { later } else { outcome }
}
