//! The variables of Hugging Face's tools, read as huggingface_hub reads them.

use std::{env, fs, path::PathBuf, time::Duration};

use crate::places::{caches_on, path_variable};

pub(super) struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    /// No token is sent, whether there is one or not.
    pub withholds_token: bool,
    pub cache: Option<PathBuf>,
    pub makes_links: bool,
    /// The variable that forbids the network, if one does.
    pub offline_by: Option<&'static str>,
    pub timeout: Duration,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
}

/// Puts in the values of `$NAME` and `${NAME}`, which no shell has done in an .env file.
fn expand(text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |expanded, piece| {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = piece.strip_prefix('{').and_then(|it| it.split_once('}'));
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        expanded + &value_of(name).map_or(format!("${piece}"), |value| value + rest)
    })
}

fn path(name: &str) -> Option<PathBuf> {
    let path = path_variable(name)?;
    let expanded = path.to_str().map(|text| expand(text, |name| env::var(name).ok()));
    Some(expanded.map_or(path, Into::into))
}

impl Settings {
    pub fn from_env() -> Self {
        // Hugging Face's tools keep to Linux's place on every system.
        let usual = || Some(caches_on("linux", &path, env::home_dir())?.join("huggingface"));
        let home = path("HF_HOME").or_else(usual);
        let in_home = |name: &str| Some(home.as_ref()?.join(name));
        let saved_token = || {
            let text = fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok()?;
            Some(text.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let token =
            variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let withholds_token = is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse::<u32>().ok());
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !withholds_token).map(|it| it.replace(['\r', '\n'], "")),
            withholds_token,
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub")),
            makes_links: !is_on("HF_HUB_DISABLE_SYMLINKS"),
            // The first that is set decides, even if it says no.
            offline_by: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
                .into_iter()
                .find(|name| variable(name).is_some())
                .filter(|name| is_on(name)),
            timeout: Duration::from_secs(seconds.filter(|&it| it > 0).unwrap_or(30).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn variables_in_a_path_are_expanded() {
        let value_of = |name: &str| (name == "DISK_1").then(|| "/big".into());
        for (text, wanted) in [
            ("$DISK_1/hf", "/big/hf"),
            ("a${DISK_1}b$DISK_1", "a/bigb/big"),
            ("$DISK_12/${OTHER}/$", "$DISK_12/${OTHER}/$"),
        ] {
            assert_eq!(super::expand(text, value_of), wanted);
        }
    }
}
