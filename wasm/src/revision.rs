//! What a hub says of a branch: its commit, and its files.

use js_sys::Array;
use wasm_bindgen::{JsCast, JsValue};

use crate::{
    js::{Thrown, property, settled_within},
    request::{Client, PATIENCE_SECONDS, discard},
};

/// The URL of a folder on a hub: `<model>/resolve/<name>/<folder>`.
pub(crate) struct Branch<'a> {
    model: &'a str,
    name: &'a str,
    folder: &'a str,
}

impl<'a> Branch<'a> {
    pub fn of(url: &'a str) -> Option<Self> {
        let (model, rest) = url.split_once("/resolve/")?;
        let (name, folder) = rest.split_once('/')?;
        Some(Self { model, name, folder })
    }

    /// The same folder at a commit, which a server has named.
    pub fn at(&self, commit: &str) -> Option<String> {
        let is_plain = !commit.is_empty() && commit.bytes().all(|it| it.is_ascii_alphanumeric());
        is_plain.then(|| format!("{}/resolve/{commit}/{}", self.model, self.folder))
    }

    /// The same folder at the branch's commit, unless the server is no real hub.
    pub async fn look_up(&self, client: &Client) -> Option<String> {
        // The hub names the commit in its answer for any small file, even one that it lacks.
        let small = format!("{}/resolve/{}/config.json", self.model, self.name);
        let answer = client.request("HEAD", &small, None).await.ok();
        match answer.and_then(|it| it.headers().get("x-repo-commit").ok()?) {
            Some(commit) => self.at(&commit),
            None => self.at(&property(&self.describe(client).await.ok()?, "sha").as_string()?),
        }
    }

    /// The names of the folder's files.
    pub async fn files(&self, client: &Client) -> Thrown<Vec<String>> {
        let siblings = property(&self.describe(client).await?, "siblings").dyn_into::<Array>();
        let name =
            |it| Some(property(&it, "rfilename").as_string()?.strip_prefix(self.folder)?.into());
        Ok(siblings.map_err(|_| "the answer has no list")?.iter().filter_map(name).collect())
    }

    async fn describe(&self, client: &Client) -> Thrown<JsValue> {
        let mut first_problem = None;
        for url in self.api_urls() {
            let problem = match client.request("GET", &url, None).await {
                Ok(response) if response.ok() => {
                    return settled_within(PATIENCE_SECONDS, response.json()?).await;
                }
                Ok(response) => {
                    discard(&response);
                    format!("the server answered {}", response.status()).into()
                }
                Err(thrown) => thrown,
            };
            first_problem.get_or_insert(problem);
        }
        Err(first_problem.unwrap_or_else(|| "it is not on a hub".into()))
    }

    /// Where the hub may describe the branch. An id is `owner/name`, or only a name.
    fn api_urls(&self) -> Vec<String> {
        let mut urls = Vec::new();
        let slashes: Vec<_> = self.model.rmatch_indices('/').take(2).collect();
        for (hub, id) in slashes.iter().rev().map(|&(at, _)| self.model.split_at(at)) {
            // The headers must stay on the origin, whose host is no part of an id.
            if hub.contains("://") {
                // Not every mirror has both forms.
                urls.extend((self.name == "main").then(|| format!("{hub}/api/models{id}")));
                urls.push(format!("{hub}/api/models{id}/revision/{}", self.name));
            }
        }
        urls
    }
}
