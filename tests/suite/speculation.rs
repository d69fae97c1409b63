//! Generators that guess ahead, or that leave single tokens to a split of their model.

use coracle::{
    ByteSize, Device, DeviceChoice, Result,
    models::{Generator, LanguageModel, Sampling, Speculation},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};

use crate::{
    models::{greedy, load, steps, tokens_of},
    paging::{assert_kept_its_budget, within},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, guesses_change_no_token);
    suite.add(&[], a_guessing_generator_starts_over_and_joins_a_batch);
    suite.add(&[], guesses_stop_at_the_end_of_the_context);
    suite.add_on_both(right_guesses_share_a_pass);
    suite.add(&[Need::Gpu], a_prompt_streams_and_single_tokens_stay_on_the_cpu);
}

/// It has pairs that came before, so there are guesses, most of them wrong.
fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|at| at * at % 23 + at % 2 * 100).collect()
}

fn guessing(model: &LanguageModel, sampling: Sampling, speculation: Speculation) -> Generator {
    let mut generator = Generator::new(model.clone(), sampling);
    generator.set_speculation(speculation);
    generator
}

fn guesses_change_no_token(device: &Device) -> Outcome {
    let (model, other) =
        (load(&Tiny::named("llama3"), device)?, load(&Tiny::large(), &Setup::Cpu.shared())?);
    // The reply crosses the end of a chunk of the cache.
    let prompt = prompt(245);
    for sampling in [Sampling::greedy(), Sampling::with_temperature(0.8, 5)?.top_k(3)] {
        let want =
            tokens_of(&steps(&mut Generator::new(model.clone(), sampling.clone()), &prompt, 24)?);
        // The first draft is always right. The second has more tokens than the model, and the third stops guessing midway.
        let drafts = [model.clone(), other.clone(), model.clone().limit_context(250)]
            .map(Speculation::draft);
        for speculation in drafts.into_iter().chain([Speculation::repeats()]) {
            let got = steps(&mut guessing(&model, sampling.clone(), speculation), &prompt, 24)?;
            assert_eq!(tokens_of(&got), want, "{sampling:?}");
        }
    }
    Ok(())
}

fn a_guessing_generator_starts_over_and_joins_a_batch() -> Outcome {
    let model = load(&Tiny::named("llama3"), &Setup::Cpu.shared())?;
    let alone = |prompt: &[u32]| steps(&mut greedy(&model), prompt, 16).map(|it| tokens_of(&it));
    let (prompt, mut both) = (
        prompt(9),
        [guessing(&model, Sampling::greedy(), Speculation::draft(model.clone())), greedy(&model)],
    );
    let want = alone(&prompt)?;
    both.iter_mut().try_for_each(|it| it.start(&prompt, 16).map(drop))?;
    // Each change comes while guesses are left.
    for (at, &token) in want.iter().enumerate().take(14) {
        let members = if (4..7).contains(&at) { 2 } else { 1 };
        assert_eq!(
            Generator::next_tokens(&mut both[..members]).wait()?[0],
            Some(token),
            "token {at}"
        );
    }
    let next = [&prompt[..], &want[..14], &[7, 7]].concat();
    assert_eq!(tokens_of(&steps(&mut both[0], &next, 16)?), alone(&next)?);
    Ok(())
}

fn guesses_stop_at_the_end_of_the_context() -> Outcome {
    let roomy = load(&Tiny::named("llama3"), &Setup::Cpu.shared())?;
    let model = roomy.clone().limit_context(20);
    let all = |mut generator: Generator| -> Result<Vec<u32>> {
        generator.start(&prompt(9), 99)?;
        std::iter::from_fn(|| generator.next_token().wait().transpose()).collect()
    };
    let want = all(greedy(&model))?;
    assert_eq!(
        (all(guessing(&model, Sampling::greedy(), Speculation::draft(roomy)))?, 12),
        (want.clone(), want.len())
    );
    Ok(())
}

fn right_guesses_share_a_pass(choice: DeviceChoice) -> Outcome {
    let (tiny, device) = (Tiny::large(), open(budgeted(choice, ByteSize::mib(6))));
    let (model, draft) = (load(&tiny, &device)?, load(&tiny, &Setup::Cpu.shared())?);
    let sampling = Sampling::with_temperature(1.0, 3)?;
    let plain = steps(&mut Generator::new(model.clone(), sampling.clone()), &prompt(5), 25)?;
    let guessed =
        steps(&mut guessing(&model, sampling, Speculation::draft(draft)), &prompt(5), 25)?;
    assert_eq!(tokens_of(&guessed), tokens_of(&plain));
    let [plain, guessed] = [plain, guessed]
        .map(|it| (it[24].1.uploaded - it[0].1.uploaded, it[24].1.dispatches - it[0].1.dispatches));
    assert!(
        2 * guessed.1 < plain.1 && (choice == DeviceChoice::Cpu || 4 * guessed.0 < plain.0),
        "{guessed:?} and {plain:?}"
    );
    assert_kept_its_budget(&device);
    Ok(())
}

fn a_prompt_streams_and_single_tokens_stay_on_the_cpu() -> Outcome {
    let tiny = Tiny::large();
    let plain = load(&tiny, &Setup::Cpu.shared())?;
    let alone = |prompt: &[u32]| steps(&mut greedy(&plain), prompt, 6).map(|it| tokens_of(&it));
    // In the smaller budget the CPU has the head too.
    for mib in [4, 8] {
        let (gpu, cpu) = (within(ByteSize::mib(mib)), open(Setup::Cpu.options()));
        let model = load(&tiny, &gpu)?;
        let split = model.split(&[gpu.clone(), cpu.clone()], 256)?;
        assert!(split.block_devices().contains(&cpu));
        let mut both = [greedy(&model), greedy(&model)];
        assert_refused(greedy(&plain).decode_with(split.clone(), 1), &["split"]);
        both[0].decode_with(split.clone(), 1)?;

        let mut text = prompt(12);
        for _ in 0..2 {
            let before = cpu.stats().dispatches;
            assert_eq!(steps(&mut both[0], &text, 1)?.len(), 1);
            assert_eq!(cpu.stats().dispatches, before, "the prompt is the GPU's");
            let (want, uploaded) = (alone(&text)?, || gpu.stats().uploaded);
            both[0].start(&text, 6)?;
            for (at, &token) in want.iter().enumerate() {
                let before = uploaded();
                assert_eq!(both[0].next_token().wait()?, Some(token));
                assert!(
                    at < 3 || uploaded() - before < 32 << 10,
                    "token {at} uploads {}",
                    uploaded() - before
                );
            }
            text.extend(want.into_iter().chain([3, 4]));
        }

        // Its cache comes back for a batch, and for guesses that the split does not take.
        let want = alone(&text)?;
        both[0].set_speculation(Speculation::draft(plain.clone()));
        both.iter_mut().try_for_each(|it| it.start(&text, 6).map(drop))?;
        for (at, &token) in want.iter().enumerate() {
            let members = 1 + usize::from(at == 0);
            assert_eq!(Generator::next_tokens(&mut both[..members]).wait()?[0], Some(token));
        }
        assert_kept_its_budget(&gpu);
    }
    Ok(())
}
