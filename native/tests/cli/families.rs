//! The commands on mixtures, recurrent models and cross-encoders.

use coracle_tests::{
    harness::{Outcome, Suite, assert_mentions},
    tiny::Tiny,
};

use crate::{
    coracle,
    finetune::{Job, TEXT, assert_within},
    generate,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], rerank_puts_the_best_text_first);
    suite.add(&[], each_form_of_experts_is_quantised_and_trained);
    suite.add(&[], info_says_what_a_token_takes_of_the_experts);
}

fn rerank_puts_the_best_text_first() -> Outcome {
    let (model, texts) = (Tiny::cross_encoder().write()?, ["oar", "a_round_boat", "tide"]);
    let rerank = || coracle(&["rerank", model.path().to_str().unwrap(), "--query", "coracle"]);
    let with_texts = || texts.iter().fold(rerank(), |run, text| run.args(&["--text", text]));
    let scores: Vec<[f32; 1]> = serde_json::from_value(with_texts().json()?["scores"].take())?;
    let mut ranked: Vec<_> = scores.into_iter().zip(texts).collect();
    ranked.sort_by(|a, b| b.0[0].total_cmp(&a.0[0]));
    let wanted: String =
        ranked.iter().map(|([score], text)| format!("{score}\t{text}\n")).collect();
    assert_eq!(with_texts().succeeds()?.0, wanted);
    let mut piped = rerank();
    piped.input = texts.join("\r\n");
    assert_eq!(piped.succeeds()?.0, wanted);
    generate(model.path()).fails_with(&["rerank"]).map(drop)
}

/// Rounding to 8 bits changes a loss little, and a wrong layout would change it much.
fn each_form_of_experts_is_quantised_and_trained() -> Outcome {
    for name in ["gemma4", "gemma4_moe", "gpt_oss", "granite_moe", "lfm2", "qwen3_5_moe"] {
        let (job, flags) = (
            Job::new(&Tiny::named(name), "a.txt", TEXT)?,
            "--lora-rank 2 --seq-len 16 --lr 0.002 --steps 2",
        );
        let (plain, rounded) = (
            job.losses("plain", flags)?,
            job.losses("rounded", &format!("{flags} --quantize q8_0"))?,
        );
        assert_within(0.02, &rounded[..1], &plain[..1]);
        assert_ne!(rounded, plain, "{name}");
        generate(&job.model)
            .args(&["--quantize", "q8_0"])
            .path("--adapter", &job.out("rounded"))
            .succeeds()?;
    }
    Ok(())
}

fn info_says_what_a_token_takes_of_the_experts() -> Outcome {
    let model = Tiny::named("mixtral").write()?;
    let (stdout, _) =
        coracle(&["info", model.path().to_str().unwrap(), "--device", "cpu"]).succeeds()?;
    assert_mentions(&stdout, &["experts   108KiB", "a token takes 54KiB"]);
    Ok(())
}
