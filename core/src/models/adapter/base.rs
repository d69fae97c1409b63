//! Whether the base that an adapter names is the model at hand. All that there is to go by is names:
//! hub ids, paths and addresses, of folders and of GGUF files.

/// The parts of a path or an address that tell one model from another, in lower case.
struct Name {
    parts: Vec<String>,
    /// The parts are an owner and a repository, and come from the hub's cache or its addresses.
    is_on_hub: bool,
    /// It is a conversion, which people publish under their own name.
    is_converted: bool,
}

/// Whether a word of a name says how the weights are stored.
fn is_format(word: &str) -> bool {
    let bits = word.trim_start_matches('i').strip_prefix('q');
    bits.is_some_and(|it| it.len() == 1 && it.parse::<u8>().is_ok())
        || ["gguf", "f16", "f32", "bf16", "fp16", "fp32", "bnb", "unsloth"].contains(&word)
}

/// The words of folders that training writes. Such a name means nothing without the folder above.
const STAGES: &str = "best checkpoint ckpt diverged epoch export final finetuned full global hf iter \
                      last latest merged model out output result run saved sft step tuned v weights";

fn without_numbers(name: &str) -> String {
    name.replace(|it: char| it.is_ascii_digit(), "")
}

impl Name {
    fn folder(&self) -> Option<&str> {
        self.parts.iter().rev().nth(1).map(String::as_str)
    }

    /// Whether it and `other` look like the results of two runs, and not like a model and its copy.
    fn is_run_beside(&self, other: &Self) -> bool {
        let name = without_numbers(self.parts.last().map_or("", String::as_str));
        let is_stage =
            name.split('-').all(|word| word.is_empty() || STAGES.split(' ').any(|it| it == word));
        let [own, others] = [self, other].map(|it| it.folder().map(without_numbers));
        !self.is_on_hub && (own == others || is_stage && other.folder() != Some("models"))
    }

    fn of(text: &str) -> Self {
        let text = text.to_lowercase();
        let all: Vec<&str> =
            text.split(['/', '\\']).filter(|it| !["", ".", ".."].contains(it)).collect();
        let cached = all.iter().find_map(|it| it.strip_prefix("models--"));
        let resolved = all.iter().rposition(|&it| it == "resolve").filter(|&at| at >= 2);
        let mut parts: Vec<String> = match (cached, resolved) {
            (Some(id), _) => id.split("--").map(Into::into).collect(),
            (_, Some(at)) => all[at - 2..at].iter().map(|&it| it.into()).collect(),
            _ => all.iter().map(|&it| it.into()).collect(),
        };
        let mut is_converted = false;
        if let Some(last) = parts.last_mut() {
            let words: Vec<&str> = last.split(['-', '_', '.', ':']).collect();
            let kept = 1 + words[1..].iter().take_while(|it| !is_format(it)).count();
            is_converted = kept < words.len();
            *last = words[..kept].join("-");
        }
        Self { parts, is_on_hub: cached.is_some() || resolved.is_some(), is_converted }
    }
}

/// A model's name without the folders that it lies in.
pub(in crate::models) fn short_name(model: &str) -> String {
    Name::of(model).parts.pop().unwrap_or_default()
}

/// Whether `base`, from an adapter's config, may mean the model that was opened as `model`.
pub(super) fn may_mean(base: &str, model: &str) -> bool {
    let may_be_id = base.split('/').count() == 2 && !base.starts_with(['.', '/']);
    let (base, model) = (Name::of(base), Name::of(model));
    // A hub's model may be copied into any folder of its name.
    let is_copy = (may_be_id || base.is_on_hub) != model.is_on_hub;
    let may_have_moved = is_copy || base.is_converted || model.is_converted;
    let depth = match may_have_moved {
        true if base.is_run_beside(&model) => 2,
        true => 1,
        false => usize::MAX,
    };
    base.parts.iter().rev().zip(model.parts.iter().rev()).take(depth).all(|(a, b)| a == b)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_of_one_model_match() {
        let cached = "/home/a/hub/models--Org--Alder-1.5B/snapshots/c0ffee";
        for (base, model, is_same) in [
            ("alder", "/data/alder/", true),
            ("./alder/", "alder", true),
            ("alder", "birch", false),
            ("alder", "alder-instruct", false),
            ("org/alder-1.5b", cached, true),
            (cached, cached, true),
            ("/copies/Alder-1.5B", cached, true),
            ("other/Alder-1.5B", cached, false),
            ("Org/Alder-1.5B-Instruct", cached, false),
            ("Org/Alder-1.5B", "C:\\models\\Alder-1.5B", true),
            ("Org/Alder-1.5B", "https://example.com/Org/Alder-1.5B/resolve/main/", true),
            ("Org/Alder-1.5B", "https://example.com/Org/Birch/resolve/main/", false),
            ("Org/Alder-1.5B", "files/alder-1.5b-q4_k_m-00001-of-00002.gguf", true),
            ("someone/Alder-1.5B-GGUF:Q4_K_M", cached, true),
            ("run1/checkpoint-500", "run2/checkpoint-500", false),
            ("run1/checkpoint-500", "/work/run1/checkpoint-500", true),
            ("poems/final_model", "/work/letters/final_model", false),
            ("run1/alder", "run2/alder", false),
            ("Org/Alder-1.5B", "models/Alder-1.5B", true),
            ("/runs/first/final", "/runs/second/final", false),
        ] {
            assert_eq!(super::may_mean(base, model), is_same, "{base} and {model}");
        }
    }
}
